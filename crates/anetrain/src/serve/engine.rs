//! The loop that generates: it takes waiting jobs into the batch, and drops those whose client has left.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use super::choice::Choice;
use crate::generate::{Batcher, Request};
use crate::{Generation, Result};

/// How long an idle engine waits before it asks whether to go on.
const PATIENCE: Duration = Duration::from_millis(100);

/// One answer to write.
pub struct Job {
    pub request: Request,
    pub choice: Choice,
}

pub fn run(
    batcher: &mut Batcher<'_, Choice>,
    jobs: &Receiver<Job>,
    goes_on: &dyn Fn() -> bool,
    on_answer: &mut dyn FnMut(&Result<Generation>),
) {
    let mut waiting = VecDeque::new();
    while goes_on() {
        if batcher.is_idle() && waiting.is_empty() {
            waiting.extend(jobs.recv_timeout(PATIENCE));
        }
        waiting.extend(jobs.try_iter());
        waiting.retain(|job| !job.choice.is_abandoned());
        let mut ended = batcher.interrupt(Choice::is_abandoned);
        while batcher.has_room()
            && let Some(Job { request, choice }) = waiting.pop_front()
        {
            batcher.start(request, choice);
        }
        ended.extend(batcher.step(Choice::push));
        for (choice, generation) in ended {
            let generation = generation.map(|it| choice.with_its_finish(it));
            on_answer(&generation);
            choice.end(generation);
        }
    }
}
