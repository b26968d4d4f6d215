//! The chips' rules.
/// A rule.
#[derive(Debug)]
pub struct Rule {
    /// Its id.
    pub id: &'static str,
    /// What to do.
    pub remedy: &'static str,
}
macro_rules! r { ($($n:ident)*) => { $(pub(crate) static $n: Rule = Rule { id: stringify!($n), remedy: "" };)* } }
r!(NAMES TYPES ARGUMENTS UNKNOWN_OP R17 R18 R24 R33);
