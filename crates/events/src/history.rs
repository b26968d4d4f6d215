//! A run's events, folded into what still stands.

use crate::{Checkpoint, End, Evaluation, Event, Notice, Placement, Sample, Start, Step};

/// What a run has done so far. Each list rises strictly by step: where a resume repeats a step,
/// only the later record is kept.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The latest start or resume.
    pub start: Option<Start>,
    /// The steps from which the run was resumed.
    pub resumes: Vec<u64>,
    /// Where each part of the work runs at present.
    pub placement: Vec<Placement>,
    /// The optimizer updates.
    pub steps: Vec<Step>,
    /// The held-out losses.
    pub evaluations: Vec<Evaluation>,
    /// The generated texts.
    pub samples: Vec<Sample>,
    /// The latest save.
    pub checkpoint: Option<Checkpoint>,
    /// Each distinct notice, the latest last.
    pub notices: Vec<Notice>,
    /// The result, unless the run is live or was killed.
    pub end: Option<End>,
}

impl History {
    /// Takes in the next event.
    pub fn record(&mut self, event: Event) {
        match event {
            Event::Start(start) => self.begin(start),
            Event::Resume(start) => {
                self.resumes.push(start.step);
                self.begin(start);
            }
            Event::Step(mut step) => {
                if let Some(placement) = step.placement.take() {
                    self.placement = placement;
                }
                supersede(&mut self.steps, step, |step| step.step);
            }
            Event::Evaluation(new) => supersede(&mut self.evaluations, new, |it| it.step),
            Event::Sample(new) => supersede(&mut self.samples, new, |it| it.step),
            Event::Checkpoint(checkpoint) => self.checkpoint = Some(checkpoint),
            Event::Notice(notice) => {
                self.notices.retain(|earlier| *earlier != notice);
                self.notices.push(notice);
            }
            Event::End(end) => self.end = Some(end),
            Event::Scoring(_) | Event::Unknown => {}
        }
    }

    /// The number of steps done.
    pub fn step(&self) -> u64 {
        let resumed = self.start.as_ref().map_or(0, |start| start.step);
        self.steps.last().map_or(0, |step| step.step).max(resumed)
    }

    /// Whether the device is a simulator, whose times are not the hardware's.
    pub fn is_simulated(&self) -> bool {
        self.start.as_ref().is_some_and(|start| start.simulated)
    }

    /// The evaluation with the lowest loss.
    pub fn best(&self) -> Option<&Evaluation> {
        let finite = self.evaluations.iter().filter(|evaluation| evaluation.loss.is_finite());
        finite.min_by(|a, b| a.loss.total_cmp(&b.loss))
    }

    /// Forgets the work after the checkpoint, which a kill lost.
    fn begin(&mut self, start: Start) {
        self.steps.retain(|step| step.step <= start.step);
        self.evaluations.retain(|evaluation| evaluation.step <= start.step);
        self.samples.retain(|sample| sample.step <= start.step);
        self.checkpoint.take_if(|checkpoint| checkpoint.step > start.step);
        self.placement = start.placement.clone();
        self.end = None;
        self.start = Some(start);
    }
}

fn supersede<T>(list: &mut Vec<T>, new: T, step: fn(&T) -> u64) {
    list.truncate(list.partition_point(|old| step(old) < step(&new)));
    list.push(new);
}
