//! The file for Ollama beside a GGUF export. `checks/test_gguf_chats.py` runs it in Ollama.

use std::fs;

use anetrain_formats::export::{self, GgufType};
use anetrain_formats::{Float, StoredModel};
use anetrain_models::Config;
use anetrain_text::Tokenizer;

use crate::fixture::Fixture;

const MODELFILE: &str = "out.gguf.Modelfile";
const TEMPLATE: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}";

/// Exports a model with this chat template as `name`, and gives the notices.
fn export_as(fixture: &Fixture, name: &str, template: Option<&str>) -> String {
    let with_template = |source| Tokenizer::bytes().with_chatml()?.with_template(source);
    let tokenizer = template.map_or(Ok(Tokenizer::bytes()), with_template).unwrap();
    let model =
        StoredModel::random(Config::llama2c([16, 5, 1, 4, 2, 300, 6], None, true).unwrap(), 0);
    let ty = GgufType::Float(Float::F32);
    export::gguf(&model, Some(&tokenizer), &fixture.path(name), ty).unwrap().join("\n")
}

fn export(fixture: &Fixture, template: Option<&str>) -> String {
    export_as(fixture, "out.gguf", template)
}

fn read(fixture: &Fixture) -> Option<String> {
    fs::read_to_string(fixture.path(MODELFILE)).ok()
}

#[test]
fn a_modelfile_follows_its_export() {
    let fixture = Fixture::new(true);
    assert!(export(&fixture, Some(TEMPLATE)).contains("ollama create"));
    let first = read(&fixture).unwrap();
    assert!(first.contains("\nFROM ./out.gguf\n") && first.contains("stop \"<|im_end|>\"\n"));
    export(&fixture, Some(&format!("Be kind. {TEMPLATE}")));
    assert!(read(&fixture).unwrap().contains("Be kind."));
    assert_eq!((export(&fixture, None), read(&fixture)), (String::new(), None));
}

#[test]
fn a_modelfile_that_the_user_wrote_or_edited_is_kept() {
    let fixture = Fixture::new(true);
    export(&fixture, Some(TEMPLATE));
    for own in [read(&fixture).unwrap() + "PARAMETER temperature 0\n", "FROM ./out.gguf\n".into()] {
        fs::write(fixture.path(MODELFILE), &own).unwrap();
        assert!(export(&fixture, Some(TEMPLATE)).contains("is kept"));
        export(&fixture, None);
        assert_eq!(read(&fixture), Some(own));
    }
}

#[test]
fn what_ollama_cannot_do_is_said() {
    let fixture = Fixture::new(true);
    let cases = [
        (TEMPLATE.replace("m.role", "loop.index"), "fixed text", false),
        (TEMPLATE.replace("m.role", "m.content"), "fixed text", false),
        (TEMPLATE.replace("in messages", "in messages[-5:]"), "fixed text", false),
        (TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), "no system", true),
        (format!("{{{{ tools or '' }}}}{TEMPLATE}"), "without tools", true),
    ];
    for (template, cause, is_written) in cases {
        let notices = export(&fixture, Some(&template));
        assert!(notices.contains(cause), "{template}: {notices}");
        assert_eq!(read(&fixture).is_some(), is_written, "{template}");
    }
    assert!(export_as(&fixture, "a\nSYSTEM b", Some(TEMPLATE)).contains("cannot spell"));
}
