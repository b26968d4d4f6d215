//! The backward pass, in two lanes.
//!
//! The main lane, on the calling thread, takes the gradients of the activations from layer to
//! layer. It sends each layer's weight gradients as a job to the side lane, a second thread, which
//! runs their kernel and adds them up on the host. So two requests are in flight, and the host's
//! passes over memory overlap the engine's work.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Instant;

use anetrain_ir::{Action, Activity, Batch, Callee, Error, Lend, ParamId, Result, Step};

use super::buffers::Buffers;
use super::forward::{MainLane, Pass};
use super::group::RowGroup;
use super::{classifier, token_rows};
use crate::buffer::{Buffer, ScaledBuffer};
use crate::kernel::{CallSite, Kernel};
use crate::parameters::Parameters;

/// The tokens' weights, in two factors. The engine differentiates with the relative ones, which
/// keeps its gradients in range, and the host multiplies the largest in as it sums them.
pub struct TokenWeights {
    /// The largest sum of one token's magnitudes, among the tokens that have a target.
    pub largest: f32,
    /// Each weight over that one.
    relative: Vec<f32>,
}

impl TokenWeights {
    /// `weights` has one for each choice of the batch.
    pub fn new(weights: &[f32], group: &RowGroup) -> Self {
        Self::of_padded(&group.pad(weights), group)
    }

    /// Weighs all targets alike on the engine, and adds nothing to the gradients.
    pub fn rehearsal(group: &RowGroup) -> Self {
        Self { largest: 0.0, ..Self::of_padded(&vec![1.0; group.choices.len()], group) }
    }

    fn of_padded(weights: &[f32], group: &RowGroup) -> Self {
        let has_target = |index: usize| group.targets[index / group.count] != Batch::UNTRAINED;
        let weights = weights.iter().enumerate();
        let trained: Vec<f32> =
            weights.map(|(at, &it)| if has_target(at) { it } else { 0.0 }).collect();
        let size = |of_token: &[f32]| of_token.iter().map(|weight| weight.abs()).sum();
        let largest = trained.chunks(group.count).map(size).fold(0.0, f32::max);
        let relative = |weight| if weight == 0.0 { 0.0 } else { weight / largest };
        Self { largest, relative: trained.into_iter().map(relative).collect() }
    }
}

/// One call of a kernel of the side lane.
struct Job<'a> {
    kernel: usize,
    site: CallSite<'a>,
    operands: Vec<ScaledBuffer>,
    /// The parameter and shard that each result is added to.
    sums: Vec<(ParamId, usize)>,
}

struct Backward<'a, 'k, 's> {
    lane: MainLane<'a, 'k>,
    weights: &'k TokenWeights,
    /// Has no capacity, so `send` waits until the last job is done and its buffers can be reused.
    jobs: SyncSender<Option<Job<'a>>>,
    lend: Lend<'s, 'a>,
    /// The gradients that will be whole once the job that was sent last is done.
    finishing: Vec<ParamId>,
}

/// Runs both lanes. Returns the exponent of the
/// gradient that leaves the classifier, and what the side lane spent its time on.
pub fn run<'a>(
    lane: MainLane<'a, '_>,
    side: &mut [Kernel],
    weights: &TokenWeights,
    lend: Lend<'_, 'a>,
) -> Result<(i32, Vec<Activity>)> {
    let MainLane { buffers, parameters, side_pool, .. } = lane;
    let (jobs, queue) = sync_channel(0);
    std::thread::scope(|scope| {
        let run = move || run_jobs(queue, side, buffers, parameters, weights.largest);
        let side_lane = scope.spawn(move || match side_pool {
            Some(pool) => pool.install(run),
            None => run(),
        });
        let exponent = Backward { lane, weights, jobs, lend, finishing: Vec::new() }.run();
        // If the side lane failed, the main lane only saw it hang up, so that error comes first.
        let spans = side_lane.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok((exponent?, spans))
    })
}

fn run_jobs(
    queue: Receiver<Option<Job<'_>>>,
    kernels: &mut [Kernel],
    buffers: &Buffers<Buffer>,
    parameters: &Parameters,
    weight: f32,
) -> Result<Vec<Activity>> {
    let mut spans = Vec::new();
    let mut record = |phase, start: Instant| {
        spans.push(Activity { phase, lane: 1, start, duration: start.elapsed() })
    };
    for job in queue.into_iter().flatten() {
        let start = Instant::now();
        let results = &buffers.weight_gradients[job.kernel];
        let gradients = kernels[job.kernel].run(job.site, &job.operands, results)?;
        record("weight gradients", start);
        let start = Instant::now();
        for ((id, shard), gradient) in job.sums.into_iter().zip(&gradients) {
            parameters[&id].accumulate(shard, gradient, weight)?;
        }
        record("gradient sums", start);
    }
    Ok(spans)
}

fn send<'a>(jobs: &SyncSender<Option<Job<'a>>>, job: Option<Job<'a>>) -> Result<()> {
    jobs.send(job).map_err(|_| Error::Device("the weight gradients failed".into()))
}

impl<'a> Backward<'a, '_, '_> {
    fn run(mut self) -> Result<i32> {
        let MainLane { schedule, parameters, group, .. } = self.lane;
        let mut exponent = 0;
        for step in schedule.ir.halves().1 {
            match step.action {
                Action::ScoreGrad => exponent = self.score_grad(step)?,
                Action::Call(ref callee) if step.trains() => {
                    self.send_weight_grads(step, callee)?
                }
                Action::Call(ref callee) => self.lane.call(step, callee, Pass::Backward)?,
                Action::Mask(number) => self.lane.write_mask(number, step.results[0])?,
                Action::EmbedGrad(id) => {
                    // The side lane may be adding to a tied table, and the order decides the bits.
                    self.send(None)?;
                    let rows: Vec<_> =
                        group.tokens.iter().map(|&id| schedule.program.trained_row(id)).collect();
                    let gradient = &self.lane.tape.activations[&step.operands[0]];
                    parameters[&id].accumulate_rows(&rows, gradient, self.weights.largest)?;
                }
                Action::Finish(id) => self.finishing.push(id),
                Action::Embed | Action::Score => unreachable!("a step of the forward pass"),
            }
        }
        self.send(None).map(|()| exponent)
    }

    fn send_weight_grads(&mut self, step: &Step, callee: &'a Callee) -> Result<()> {
        let schedule = self.lane.schedule;
        let function = &schedule.ir.functions[callee.function];
        let is_read = |id: ParamId| {
            let mut inputs = step.operands.iter().zip(function.inputs());
            inputs.any(|(&operand, &input)| operand == id.0 && function.use_count(input) > 0)
        };
        let mut rotating = self.lane.shards_of_call(callee.call);
        rotating.retain(|&(id, _)| is_read(id));
        self.lane.with_weights(&rotating, &Vec::new(), |_| Ok(()))?;
        self.send(Some(Job {
            kernel: schedule.kernel_of[&callee.function],
            site: CallSite { index: callee.call, name: &callee.name },
            operands: self.lane.operands(step)?,
            sums: callee.trained.iter().map(|&id| (id, 0)).collect(),
        }))?;
        // Another layer's weights must not take over a surface that the job still reads.
        if rotating.is_empty() { Ok(()) } else { self.send(None) }
    }

    /// Runs the classifier's backward pass, and returns the exponent of the hidden state's gradient.
    fn score_grad(&mut self, step: &Step) -> Result<i32> {
        let MainLane { schedule, buffers, parameters, .. } = self.lane;
        let scores = self.lane.tape.scores.take().expect("a forward pass came before");
        let TokenWeights { largest, relative } = self.weights;
        if let Some(rows) = &schedule.program.token_rows {
            let addend = token_rows::classifier_gradient(&self.lane, &scores, relative)?;
            parameters[&rows.classifier].accumulate_from_host(&addend, *largest);
        }
        let send_job = |shard, d_logits| {
            let kernel = schedule.classifiers[scores.classifier].weight_grads.expect("it trains");
            let (operands, sums) =
                (vec![d_logits, scores.hidden.clone()], vec![(schedule.program.classifier, shard)]);
            send(&self.jobs, Some(Job { kernel, site: classifier::site(shard), operands, sums }))
        };
        let gradient =
            self.lane.score_grad(&scores, relative, buffers.of(step.results[0]), send_job)?;
        let exponent = gradient.scale.exponent;
        self.lane.tape.activations.insert(step.results[0], gradient);
        Ok(exponent)
    }

    /// Waits for the job before, starts this one, and lends the gradients that are now whole.
    fn send(&mut self, job: Option<Job<'a>>) -> Result<()> {
        send(&self.jobs, job)?;
        for id in self.finishing.drain(..) {
            (self.lend)(id, self.lane.parameters[&id].lend_gradient());
        }
        Ok(())
    }
}
