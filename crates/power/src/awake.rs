//! Keeps a Mac from going to sleep when it is idle. The display may still sleep, and so does a
//! laptop whose lid is closed.

use std::process::{Child, Command, Stdio};

/// The machine stays awake until this is dropped, or until the process ends.
#[derive(Debug)]
pub struct KeepAwake(Option<Child>);

impl KeepAwake {
    /// Does nothing on other systems.
    pub fn start() -> Self {
        if cfg!(target_os = "macos") {
            Self::with(Command::new("/usr/bin/caffeinate"))
        } else {
            Self(None)
        }
    }

    /// A run can do without it, so a helper that does not start is no error.
    fn with(mut helper: Command) -> Self {
        helper.args(["-i", "-w", &std::process::id().to_string()]);
        Self(helper.stdin(Stdio::null()).stderr(Stdio::null()).spawn().ok())
    }
}

impl Drop for KeepAwake {
    fn drop(&mut self) {
        if let Some(helper) = &mut self.0 {
            let _ = helper.kill().and_then(|()| helper.wait());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn the_helper_watches_this_process_and_ends_with_the_guard() {
        let mut helper = Command::new("sh");
        helper.args(["-c", "echo \"$*\"; exec sleep 600", "sh"]).stdout(Stdio::piped());
        let mut awake = KeepAwake::with(helper);
        let mut lines = BufReader::new(awake.0.as_mut().unwrap().stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), format!("-i -w {}", std::process::id()));
        drop(awake);
        assert!(lines.next().is_none());
    }
}
