//! Options by name, as a config file and Python give them. Each becomes its flag, so all three are checked alike.

use std::any::TypeId;
use std::error::Error;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Command, FromArgMatches};
use serde_json::{Map, Value};

/// The option that `key` names, with underscores or hyphens. The flag is true if the option says the
/// opposite, as `--no-shuffle` does of `shuffle`.
pub fn find<'a>(command: &'a Command, key: &str) -> Result<(&'a Arg, bool), String> {
    let name = key.replace('_', "-");
    let all = || {
        command
            .get_arguments()
            .filter(|arg| !["help", "version", "config"].contains(&arg.get_id().as_str()))
    };
    let named = |name: &str| all().find(|arg| arg.get_long() == Some(name));
    let opposite = || named(&format!("no-{name}")).map(|arg| (arg, true));
    named(&name).map(|arg| (arg, false)).or_else(opposite).ok_or_else(|| {
        let known = all().filter(|arg| !arg.is_hide_set()).filter_map(Arg::get_long);
        let nearest =
            known.map(|long| (strsim::jaro(&name, long), long)).max_by(|a, b| a.0.total_cmp(&b.0));
        let guess =
            nearest.filter(|(likeness, _)| *likeness > 0.8).map(|(_, long)| long.replace('-', "_"));
        let guess = guess.map(|name| format!("; did you mean {name}?")).unwrap_or_default();
        format!("{} has no option {key:?}{guess}", command.get_name())
    })
}

pub fn is_switch(arg: &Arg) -> bool {
    arg.get_num_args().is_some_and(|count| !count.takes_values())
}

pub fn takes_several(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Append)
}

fn is_path(arg: &Arg) -> bool {
    arg.get_value_parser().type_id() == TypeId::of::<PathBuf>() || arg.get_id() == "chat_template"
}

/// No shell has expanded a `~` here, and a folder of that name is dangerous to remove.
fn from_home(path: &str) -> String {
    let inside = Path::new(path).strip_prefix("~").ok().zip(std::env::home_dir());
    inside.map_or(path.into(), |(rest, home)| home.join(rest).display().to_string())
}

/// The words of a command line that give an option this value. A null gives none.
pub fn words(command: &Command, key: &str, value: &Value) -> Result<Vec<String>, String> {
    let (arg, is_opposite) = find(command, key)?;
    let flag = format!("--{}", arg.get_long().unwrap_or_default());
    let word = |value: &Value| {
        let text = match value {
            Value::String(text) if is_path(arg) => from_home(text),
            Value::String(text) => text.clone(),
            Value::Number(_) | Value::Object(_) => value.to_string(),
            _ => return Err(format!("{key} takes a number or a text, not {value}")),
        };
        // A command of this one option, so that the error is about nothing else.
        let alone = Command::new("")
            .no_binary_name(true)
            .arg(Arg::new(arg.get_id()).value_parser(arg.get_value_parser().clone()));
        match alone.try_get_matches_from(["--", &text]) {
            Ok(_) => Ok(format!("{flag}={text}")),
            Err(error) => Err(format!(
                "{key} is {text:?}: {}",
                error.source().map_or(error.kind().to_string(), |it| it.to_string())
            )),
        }
    };
    match value {
        Value::Null => Ok(Vec::new()),
        Value::Bool(is_on) if is_switch(arg) => {
            Ok((*is_on != is_opposite).then(|| flag.clone()).into_iter().collect())
        }
        _ if is_switch(arg) => Err(format!("{key} takes true or false, not {value}")),
        Value::Array(several) if takes_several(arg) => several.iter().map(word).collect(),
        one => Ok(vec![word(one)?]),
    }
}

/// The options of the function `name`, from its keywords.
pub fn parse<T: clap::Args + FromArgMatches>(
    name: &'static str,
    keywords: &Map<String, Value>,
) -> Result<T, String> {
    let mut command = T::augment_args(Command::new(name).no_binary_name(true));
    command.build();
    let words: Vec<_> = keywords
        .iter()
        .map(|(key, value)| words(&command, key, value))
        .collect::<Result<_, _>>()?;
    let parsed = command
        .try_get_matches_from(words.concat())
        .and_then(|matches| T::from_arg_matches(&matches));
    parsed.map_err(|error| {
        // The rest is about a command line.
        let whole = error.render().to_string();
        let first = whole.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        first.split_whitespace().collect::<Vec<_>>().join(" ")
    })
}
