//! A chat template in Go's template language, which is the one that Ollama runs.
//!
//! Jinja's code is not translated. The template is run on chats whose messages are stand-ins, and
//! the text between those is kept. That text must then predict the prompts of longer chats too.

use anetrain_text::{Chat, Conversation, Message};

// Private-use characters survive trimming and changes of case.
const SYSTEM: &str = "\u{F8F0}\u{F8F1}";
const QUESTION: &str = "\u{F8F2}\u{F8F3}";
const ANSWER: &str = "\u{F8F4}\u{F8F5}";
/// Chats with up to this many questions are compared with the template's own prompts.
const CHECKED_QUESTIONS: usize = 5;
const UNTRANSLATABLE: &str = "the chat template does not put fixed text around each message";

pub(super) struct Translation {
    pub source: String,
    /// Whether it has a place for a system message.
    pub has_system: bool,
}

/// `start` is the text of a token that Ollama puts before each prompt by itself.
pub(super) fn translate(chat: &Chat, start: &str) -> Result<Translation, String> {
    let prompt = |system: bool, roles: &[&str]| {
        let roles = system.then_some(&"system").into_iter().chain(roles);
        let messages = roles.map(|role| Message::new(role, stand_in(role))).collect();
        let text = chat.prompt_text(&Conversation { messages, ..Conversation::default() });
        let text = text.map_err(|error| error.to_string())?;
        Ok(text.strip_prefix(start).unwrap_or(&text).to_owned())
    };
    let plain = Frame::learn(&|roles| prompt(false, roles))?;
    let has_system = prompt(true, &["user"]).is_ok_and(|text: String| text.contains(SYSTEM));
    let instructed =
        if has_system { Frame::learn(&|roles| prompt(true, roles))? } else { plain.clone() };
    let piece = |pick: fn(&Frame) -> &String| {
        choice("$.System", print(pick(&instructed)), print(pick(&plain)))
    };

    let opening = choice("$last", piece(|f| &f.before_only), piece(|f| &f.before_first));
    let later = choice("$last", piece(|f| &f.before_last), piece(|f| &f.before_later));
    let question = [
        choice("$first", opening, later),
        action(".Content"),
        choice("$last", piece(|f| &f.after_last), piece(|f| &f.after_earlier)),
    ];
    let answer =
        [choice("$first", piece(|f| &f.before_first_answer), String::new()), action(".Content")];
    let turn = |parts: &[String]| indent(&(parts.concat() + &action("$first = false")));
    let message = [
        action("$last := eq (len (slice $.Messages $index)) 1"),
        action("if eq .Role \"user\""),
        turn(&question),
        action("else if eq .Role \"assistant\""),
        turn(&answer),
        action("end"),
    ];
    let source = [
        action("$first := true"),
        action("range $index, $_ := .Messages"),
        indent(&message.concat()),
        action("end"),
    ];
    Ok(Translation { source: source.concat().trim_end().into(), has_system })
}

fn stand_in(role: &str) -> &'static str {
    match role {
        "system" => SYSTEM,
        "user" => QUESTION,
        _ => ANSWER,
    }
}

/// The roles of a chat that ends with its last question.
fn roles(questions: usize) -> Vec<&'static str> {
    ["user", "assistant"].into_iter().cycle().take(2 * questions - 1).collect()
}

/// Gives the prompt for a chat of stand-ins with these roles.
type Prompter<'a> = &'a dyn Fn(&[&str]) -> Result<String, String>;

/// The text around the questions of a chat. Any piece may hold the system message, since some
/// templates put that into the first question, or into the last.
#[derive(Clone)]
struct Frame {
    before_only: String,
    before_first: String,
    before_later: String,
    before_last: String,
    /// It opens the answer that follows.
    after_earlier: String,
    /// It ends with the generation prompt.
    after_last: String,
    /// Ollama drops the oldest messages of a long chat, which may leave an answer first.
    before_first_answer: String,
}

impl Frame {
    fn learn(prompt: Prompter<'_>) -> Result<Self, String> {
        let around = |roles: &[&str]| prompt(roles).map(|text| split(&text, roles));
        let (of_one, of_three) = (around(&roles(1))?, around(&roles(3))?);
        let [before_only, after_last] = as_array(of_one)?;
        let [before_first, after_earlier, before_later, _, before_last, _] = as_array(of_three)?;
        // If the template wants a question first, it gets an empty one.
        let greeting = around(&["assistant", "user"]).ok().flatten();
        let before_first_answer = greeting
            .map_or(format!("{before_first}{after_earlier}"), |mut pieces| pieces.remove(0));
        let frame = Self {
            before_only,
            before_first,
            before_later,
            before_last,
            after_earlier,
            after_last,
            before_first_answer,
        };
        for questions in 1..=CHECKED_QUESTIONS {
            if prompt(&roles(questions))? != frame.prompt(questions) {
                return Err(UNTRANSLATABLE.into());
            }
        }
        Ok(frame)
    }

    /// What the Go template writes for a chat of stand-ins.
    fn prompt(&self, questions: usize) -> String {
        let turn = |index: usize| {
            let is_last = index + 1 == questions;
            let before = match (index == 0, is_last) {
                (true, true) => &self.before_only,
                (true, false) => &self.before_first,
                (false, false) => &self.before_later,
                (false, true) => &self.before_last,
            };
            if is_last {
                format!("{before}{QUESTION}{}", self.after_last)
            } else {
                format!("{before}{QUESTION}{}{ANSWER}", self.after_earlier)
            }
        };
        (0..questions).map(turn).collect()
    }
}

/// The text before, between and after the messages, if each is there once and in its place.
fn split(prompt: &str, roles: &[&str]) -> Option<Vec<String>> {
    let (mut pieces, mut rest) = (Vec::new(), prompt);
    for role in roles {
        let (before, after) = rest.split_once(stand_in(role))?;
        pieces.push(before.to_owned());
        rest = after;
    }
    pieces.push(rest.into());
    let repeats = pieces.iter().any(|piece| piece.contains(QUESTION) || piece.contains(ANSWER));
    (!repeats).then_some(pieces)
}

fn as_array<const N: usize>(pieces: Option<Vec<String>>) -> Result<[String; N], &'static str> {
    pieces.and_then(|pieces| pieces.try_into().ok()).ok_or(UNTRANSLATABLE)
}

/// One line of Go. The dash drops the white space before it, so the layout writes nothing.
fn action(code: &str) -> String {
    format!("{{{{- {code} }}}}\n")
}

fn indent(lines: &str) -> String {
    lines.lines().map(|line| format!("  {line}\n")).collect()
}

fn choice(condition: &str, then: String, otherwise: String) -> String {
    if then == otherwise {
        return then;
    }
    let otherwise =
        if otherwise.is_empty() { otherwise } else { action("else") + &indent(&otherwise) };
    [action(&format!("if {condition}")), indent(&then), otherwise, action("end")].concat()
}

/// Go that writes `text`, with the system message in the place of its stand-in.
fn print(text: &str) -> String {
    let literal = |part: &str| if part.is_empty() { String::new() } else { action(&quoted(part)) };
    text.split(SYSTEM).map(literal).collect::<Vec<_>>().join(&action("$.System"))
}

/// A Go string. In one, no text can act as template code or end the Modelfile's own quotes. Ollama
/// drops characters that it cannot print, so those are escaped too.
fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".into(),
        ' '..='~' => c.into(),
        '\u{10000}'.. => format!("\\U{:08x}", u32::from(c)),
        _ if c.is_alphanumeric() => c.into(),
        _ => format!("\\u{:04x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
