use anetrain_chip::Chip;
use anetrain_mil::{
    Argument, Attribute, DType, Data, Header, Literal, MAX_TEXT_BYTES, Name, Operand, Program,
    Span, Statement, Type, Variable, blob, check, parse,
};
use half::f16;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use strum::VariantArray;

use crate::{builder, text};

fn word() -> impl Strategy<Value = Name> {
    select(vec!["x", "_a", "v12", "Wq", "tensors", "fp16_x", "BLOBFILE"]).prop_map(Name::from)
}

fn string() -> impl Strategy<Value = String> {
    vec(select(vec!['a', '"', '\\', '/', ' ', '}', 'é', '\r']), 0..6).prop_map(String::from_iter)
}

fn ty() -> impl Strategy<Value = Type> {
    (select(DType::VARIANTS), vec(1..3usize, 0..4))
        .prop_map(|(dtype, shape)| Type::new(dtype, shape))
}

fn literal() -> impl Strategy<Value = Literal> {
    (ty(), any::<bool>()).prop_flat_map(|(ty, stored)| {
        let count = ty.elements();
        let floats = |one: BoxedStrategy<f32>| {
            vec(one.prop_map(|x| if x.is_nan() { f32::INFINITY } else { x }), count)
                .prop_map(Data::Floats)
                .boxed()
        };
        let data = match (ty.dtype, ty.dtype.range()) {
            (dtype, _) if stored && blob::holds(dtype) => (string(), any::<u64>())
                .prop_map(|(path, offset)| Data::Blob { path, offset })
                .boxed(),
            (_, Some(range)) => vec(range, count).prop_map(Data::Ints).boxed(),
            (DType::Bool, _) => vec(any::<bool>(), count).prop_map(Data::Bools).boxed(),
            (DType::String, _) => vec(string(), count).prop_map(Data::Strings).boxed(),
            (DType::Fp16, _) => {
                floats(any::<u16>().prop_map(|bits| f16::from_bits(bits).to_f32()).boxed())
            }
            _ => floats(any::<u32>().prop_map(f32::from_bits).boxed()),
        };
        data.prop_map(move |data| Literal::new(ty.clone(), data))
    })
}

fn variable() -> impl Strategy<Value = Variable> {
    (word(), ty()).prop_map(|(name, ty)| Variable::new(&name.text, ty))
}

fn statement() -> impl Strategy<Value = Statement> {
    let operand = prop_oneof![
        word().prop_map(Operand::Name),
        vec(word(), 0..3).prop_map(Operand::Tuple),
        literal().prop_map(Operand::Literal),
    ];
    let arguments = vec((word(), operand).prop_map(|(key, value)| Argument { key, value }), 0..3);
    let attributes =
        vec((word(), literal()).prop_map(|(key, value)| Attribute { key, value }), 0..3);
    (vec(variable(), 1..3), word(), arguments, attributes).prop_map(
        |(results, op, arguments, attributes)| Statement { results, op, arguments, attributes },
    )
}

/// Any tree, whether or not it is well typed.
fn program() -> impl Strategy<Value = Program> {
    let header = (select(vec!["1.3", "1.0"]), vec((string(), string()), 0..3)).prop_map(
        |(version, build_info)| Header { version: version.into(), build_info, ..Header::current() },
    );
    (header, vec(variable(), 0..3), vec(statement(), 0..4), vec(word(), 1..3)).prop_map(
        |(header, inputs, statements, outputs)| Program {
            header,
            inputs,
            statements,
            outputs,
            comment: Span::default(),
        },
    )
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn printing_then_parsing_is_the_identity(program in program()) {
        let text = program.to_string();
        let parsed = parse(&text).unwrap();
        prop_assert_eq!(parsed.to_string(), text);
        prop_assert_eq!(parsed, program);
    }

    #[test]
    fn a_program_with_changed_words_gets_findings_inside_its_text(
        changes in vec(any::<(Index, Index)>(), 1..3),
    ) {
        let text = builder::sample().program.to_string();
        let mut words: Vec<_> = text.split_inclusive(|c: char| !c.is_alphanumeric()).collect();
        for (target, source) in changes {
            // A word with the same punctuation after it often gets past the parser.
            let at = target.index(words.len());
            let alike = |word: &&str| word.chars().last() == words[at].chars().last();
            words[at] = *source.get(&words.iter().copied().filter(alike).collect::<Vec<_>>());
        }
        let text = words.concat();
        let found = parse(&text).map_or_else(|error| vec![error], |program| check(&program, Chip::M1));
        prop_assert!(found.iter().all(|one| text.get(one.span.range()).is_some()));
    }
}

#[test]
fn the_older_dialect_gives_the_same_statements() {
    let older = r#"program(1.0)
        [buildInfo = dict<tensor<string, []>, tensor<string, []>>({{"coremlc-version", "3505.4.1"}})]
        { func main<ios16>(tensor<fp16, [32]> x) {
            tensor<fp16, []> c = const()[name = tensor<string, []>("c"), val = tensor<fp16, []>(0.125)];
            tensor<fp16, [32]> w = const()[name = tensor<string, []>("w"), val = tensor<fp16, [32]>(
                BLOBFILE(path = tensor<string, []>("@model_path/w"), offset = tensor<uint64, []>(64)))];
        } -> (x); }"#;
    let current =
        text("T[32] x", &["c = fp16(0x1.0000000000000p-3)", "w = T[32](BLOB(w, 64))"], "x");
    let older = parse(older).unwrap();
    assert_eq!(older.header.build_info, [("coremlc-version".into(), "3505.4.1".into())]);
    assert_eq!(older.statements, parse(&current).unwrap().statements);
    assert!(older.to_string().contains("offset = tensor<uint64, []>(64)"));
}

#[test]
fn a_byte_order_mark_and_windows_line_ends_change_nothing() {
    let program = builder::sample().program;
    let saved = parse(&format!("\u{feff}{}", program.to_string().replace('\n', "\r\n"))).unwrap();
    assert_eq!(saved, program);
    assert!(check(&saved, Chip::M1).is_empty());
}

#[test]
fn every_cut_of_a_program_is_an_error() {
    let whole = text("T[2] x", &["c = T[2]([1, 2e-3])", "T[2] y = add(x = x, y = c)"], "y");
    assert!(parse(&whole).is_ok());
    assert!((0..whole.trim_end().len()).all(|length| parse(&whole[..length]).is_err()));
}

#[test]
fn a_syntax_error_points_at_its_cause() {
    let deep = format!("c = T[1]({})", "[".repeat(100_000));
    let high = format!("T[{}1] y = abs(x = x)", "1, ".repeat(16));
    let cases = [
        ("T[2] y = softmax(x = x, axis = 1)", "1", "a `const` of its own"),
        ("T[?, 2] y = abs(x = x)", "?", "static"),
        ("c = T[3]([1, 2])", "[1, 2]", "has 2 items"),
        ("c = T[1, 2]([7, 2])", "7", "its own brackets"),
        ("c = int8(128)", "128", "fits int8"),
        ("c = fp16(nan)", "nan", "a number"),
        ("c = string(“a”)", "“", "U+201C"),
        ("T[2, 0] y = abs(x = x)", "tensor<fp16, [2, 0]>", "size 0"),
        ("T[4294967296, 4294967296] y = abs(x = x)", "tensor<", "limit"),
        (&deep, "[", "a number"),
        (&high, "tensor<", "rank of 17"),
    ];
    for (statement, place, message) in cases {
        let text = text("T[2] x", &[statement], "x");
        let error = parse(&text).unwrap_err();
        assert!(text[error.span.range()].starts_with(place), "{error}");
        assert!(error.message.contains(message), "{error}");
    }
    assert!(parse(&" ".repeat(MAX_TEXT_BYTES + 1)).unwrap_err().message.contains("16 MiB"));
}
