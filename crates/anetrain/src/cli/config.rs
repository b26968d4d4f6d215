//! `--config FILE`: further flags from a YAML file, for the options that the command line leaves open.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use serde::de::{DeserializeSeed, Deserializer, MapAccess, Visitor};
use serde_json::Value;

use super::{Failure, Outcome, keywords};

const MOST_BYTES: usize = 1 << 20;

/// The command line, with the flags of any config file added.
pub fn complete(mut command: Command, mut line: Vec<OsString>) -> Outcome<Vec<OsString>> {
    // The file may have what is required, so errors wait for the whole line.
    let Ok(matches) = command.clone().ignore_errors(true).try_get_matches_from(&line) else {
        return Ok(line);
    };
    command.build();
    let (mut command, mut matches) = (&command, &matches);
    while let Some((inner, given)) =
        matches.subcommand().and_then(|(name, given)| Some((command.find_subcommand(name)?, given)))
    {
        (command, matches) = (inner, given);
    }
    let Ok(Some(path)) = matches.try_get_one::<PathBuf>("config") else { return Ok(line) };
    let at_fault = |cause: String| Failure::Usage(format!("{}: {cause}", path.display()));
    let mut words = Vec::new();
    let mut seen = Vec::new();
    for (key, value) in read(path, command)? {
        let (arg, _) = keywords::find(command, &key).map_err(at_fault)?;
        if seen.contains(&arg) {
            return Err(at_fault(format!("{key} is given twice; keep one")));
        }
        seen.push(arg);
        let own = keywords::words(command, &key, &value).map_err(at_fault)?;
        words.extend(own.into_iter().filter(|_| !is_overruled(arg, command, matches)));
    }
    let end = line.iter().position(|word| word == "--").unwrap_or(line.len());
    line.splice(end..end, words.into_iter().map(OsString::from));
    Ok(line)
}

/// Whether the command line has this option, or one that cannot go with it.
fn is_overruled(arg: &Arg, command: &Command, matches: &ArgMatches) -> bool {
    let excludes = |a: &Arg, b: &Arg| command.get_arg_conflicts_with(a).contains(&b);
    let is_given = |other: &&Arg| {
        let id = other.get_id();
        matches.ids().any(|present| present == id)
            && matches.value_source(id.as_str()) == Some(ValueSource::CommandLine)
    };
    command
        .get_arguments()
        .filter(is_given)
        .any(|given| given == arg || excludes(given, arg) || excludes(arg, given))
}

fn read(path: &Path, command: &Command) -> Outcome<Vec<(String, Value)>> {
    let bytes = anetrain_disk::read_file_or_pipe(path)?;
    if bytes.len() > MOST_BYTES {
        return Err(Failure::new(format!(
            "{} is over {} MiB, so it is no config",
            path.display(),
            MOST_BYTES >> 20
        )));
    }
    let text = anetrain_disk::into_text(path, bytes)?;
    let entries =
        serde_saphyr::with_deserializer_from_str(&text, |yaml| Entries(command).deserialize(yaml));
    entries.map_err(|cause| {
        let cause = cause.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        Failure::Usage(format!(
            "{} is not YAML with a `name: value` on each line: {cause}",
            path.display()
        ))
    })
}

/// Reads each value as its option's type, so that `out: 007` and `system: no` stay as they are written.
struct Entries<'a>(&'a Command);

impl<'de> DeserializeSeed<'de> for Entries<'_> {
    type Value = Vec<(String, Value)>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = Vec<(String, Value)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("names and values")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let is_json = |arg: &Arg| arg.get_value_names().is_some_and(|names| names == ["JSON"]);
        let is_text =
            |(arg, _)| !keywords::is_switch(arg) && !keywords::takes_several(arg) && !is_json(arg);
        let mut entries = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            let value = match keywords::find(self.0, &key).is_ok_and(is_text) {
                true => map.next_value::<Option<String>>()?.into(),
                false => map.next_value()?,
            };
            entries.push((key, value));
        }
        Ok(entries)
    }
}
