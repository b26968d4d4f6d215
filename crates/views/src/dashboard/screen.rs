//! The terminal, borrowed whole and always given back.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, IsTerminal, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, panic, thread};

use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::cursor::Show;
use ratatui::crossterm::execute;
use ratatui::crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::layout::Size;
use ratatui::style::Color;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use super::Picture;

const CTRL_C: u8 = 3;

/// How the user left the dashboard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// With `q`.
    Quit,
    /// With Ctrl-C, or a signal that asks the process to end.
    Interrupt,
}

/// Where the terminal is.
#[derive(Clone, Copy, Debug)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Drops what a vanished terminal refuses. Ratatui would report that with `eprintln!` as it closes,
/// which panics when stderr is the same terminal.
impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        _ = match self {
            Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Stream::Stderr => io::stderr().write_all(bytes),
        };
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether the terminal is in raw mode, on its alternate screen.
static TAKEN: AtomicBool = AtomicBool::new(false);

/// Restores the terminal when it is dropped, and before a panic prints its message.
pub struct Screen {
    terminal: Terminal<CrosstermBackend<BufWriter<Stream>>>,
    stream: Stream,
    size: Size,
    colour: bool,
    keys: mpsc::Receiver<Exit>,
    stop: Arc<AtomicBool>,
}

impl Screen {
    /// From now on, a signal that would end the process only sets `stop`.
    pub fn open(mut stream: Stream, stop: &Arc<AtomicBool>) -> io::Result<Self> {
        for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
            signal_hook::flag::register(signal, Arc::clone(stop))?;
        }
        let report_panic = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            restore(stream);
            report_panic(panic);
        }));

        let terminal = Terminal::new(CrosstermBackend::new(BufWriter::new(stream)))?;
        let colour = env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let (size, keys) = (terminal.size()?, listen()?);
        let screen = Self { terminal, stream, size, colour, keys, stop: Arc::clone(stop) };
        terminal::enable_raw_mode()?;
        TAKEN.store(true, Ordering::SeqCst);
        execute!(stream, EnterAlternateScreen)?;
        Ok(screen)
    }

    pub fn draw(&mut self, picture: Picture<'_>) -> io::Result<()> {
        if !TAKEN.load(Ordering::SeqCst) {
            return Err(io::Error::other("it was given back after a panic"));
        }
        let drawn = self.terminal.draw(|frame| {
            frame.render_widget(picture, frame.area());
            if !self.colour {
                frame.buffer_mut().content.iter_mut().for_each(|cell| cell.fg = Color::Reset);
            }
        })?;
        self.size = drawn.area.as_size();
        Ok(())
    }

    pub fn was_resized(&self) -> bool {
        self.terminal.size().is_ok_and(|size| size != self.size)
    }

    /// Waits up to `time` for the user to leave.
    pub fn wait(&self, time: Duration) -> Option<Exit> {
        let key = match self.keys.recv_timeout(time) {
            Ok(exit) => Some(exit),
            Err(mpsc::RecvTimeoutError::Timeout) => None,
            // The terminal has hung up. Its signal may be just behind.
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                thread::sleep(time);
                Some(Exit::Quit)
            }
        };
        if self.stop.load(Ordering::SeqCst) { Some(Exit::Interrupt) } else { key }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore(self.stream);
    }
}

fn restore(mut stream: Stream) {
    if TAKEN.swap(false, Ordering::SeqCst) {
        // This fails only if the terminal is gone.
        _ = terminal::disable_raw_mode();
        _ = execute!(stream, LeaveAlternateScreen, Show);
    }
}

/// Reads bytes, since only two keys matter and crossterm's reader spins on a terminal that has
/// hung up.
fn listen() -> io::Result<mpsc::Receiver<Exit>> {
    let keyboard: Box<dyn Read + Send> = match io::stdin() {
        stdin if stdin.is_terminal() => Box::new(stdin),
        _ => Box::new(File::open("/dev/tty")?),
    };
    let (sender, keys) = mpsc::channel();
    thread::spawn(move || {
        let mut bytes = BufReader::new(keyboard).bytes().map_while(Result::ok);
        let exit = bytes.find_map(|key| match key {
            b'q' => Some(Exit::Quit),
            CTRL_C => Some(Exit::Interrupt),
            _ => None,
        });
        exit.map(|exit| sender.send(exit))
    });
    Ok(keys)
}
