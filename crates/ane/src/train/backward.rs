//! The backward pass, in two lanes.
//!
//! The calling thread runs the chain of input gradients. After each link it hands a job to a
//! second thread, which computes that link's weight gradients and adds them up on the host. So two
//! requests are in flight, and the host's passes over memory overlap the engine's work.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Instant;

use anetrain_ir::{
    Activity, BackwardPass, Error, GradientSum, Lend, Operand, ParamId, Result, Stage, Unfinished,
};

use super::blueprint::Blueprint;
use super::buffers::Buffers;
use super::forward::{Pass, Tape, weights_of};
use super::{Parameters, Trainer, token_rows};
use crate::buffer::{Buffer, Stored};
use crate::kernel::{Kernel, Site};
use crate::lower::GRADIENT_SCALE;
use crate::scaling::Scale;

struct Job<'a> {
    kernel: usize,
    site: Site<'a>,
    operands: Vec<Stored>,
    /// The parameter and shard that each result is added to.
    sums: Vec<(ParamId, usize)>,
}

struct Chain<'a, 's> {
    blueprint: &'a Blueprint,
    buffers: &'a Buffers<Buffer>,
    parameters: &'a Parameters,
    kernels: &'s mut [Kernel],
    /// Has no room, so a send returns only when the job before is done. The buffers rely on that.
    jobs: SyncSender<Option<Job<'a>>>,
    /// The links run so far.
    turn: usize,
    lend: Lend<'s, 'a>,
    unfinished: Unfinished,
    /// The parameters to which the job that was sent last makes the final addition.
    finishing: Vec<ParamId>,
}

impl Trainer {
    pub(super) fn backward(
        &mut self,
        pass: &Pass,
        tape: &Tape,
        weight: f32,
        sum: Option<&mut dyn GradientSum>,
    ) -> Result<()> {
        let Self { blueprint, parameters, buffers, chain, side, side_pool, .. } = self;
        let (blueprint, parameters, buffers) = (&*blueprint, &*parameters, &*buffers);
        let (side_pool, mut exponent, mut spans) = (side_pool.as_ref(), 0, Vec::new());
        let both_lanes: BackwardPass<'_, '_> = Box::new(|lend| {
            let (start, (jobs, queue)) = (Instant::now(), sync_channel(0));
            (exponent, spans) = std::thread::scope(|scope| {
                let run = move || run_jobs(queue, side, buffers, parameters, weight);
                let lane = scope.spawn(move || match side_pool {
                    Some(pool) => pool.install(run),
                    None => run(),
                });
                let chain = Chain {
                    blueprint,
                    buffers,
                    parameters,
                    kernels: chain,
                    jobs,
                    turn: 0,
                    lend,
                    unfinished: Unfinished::new(&blueprint.program),
                    finishing: Vec::new(),
                };
                let exponent = chain.run(pass, tape, weight);
                // If the side failed, the chain only saw it hang up, so the side's error is first.
                let spans = lane.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                Ok::<_, Error>((exponent?, spans))
            })?;
            spans.push(Activity { phase: "backward", lane: 0, start, duration: start.elapsed() });
            Ok(())
        });
        match sum {
            Some(sum) => sum.during(&blueprint.program, both_lanes)?,
            None => both_lanes(&mut |_, _| ())?,
        }
        if tape.shares.iter().flatten().any(|&share| share > 0.0) && weight > 0.0 {
            self.loss_scale = Some(2f64.powi(exponent) / f64::from(weight));
        }
        self.record(spans);
        Ok(())
    }
}

fn run_jobs(
    queue: Receiver<Option<Job<'_>>>,
    kernels: &mut [Kernel],
    buffers: &Buffers<Buffer>,
    parameters: &Parameters,
    weight: f32,
) -> Result<Vec<Activity>> {
    let mut spans = Vec::new();
    for job in queue.into_iter().flatten() {
        let start = Instant::now();
        let gradients = kernels[job.kernel].run(
            job.site,
            &job.operands,
            &buffers.weight_gradients[job.kernel],
        )?;
        let computed = Instant::now();
        for ((id, shard), gradient) in job.sums.into_iter().zip(&gradients) {
            parameters[&id].accumulate(shard, gradient, weight)?;
        }
        spans.push(Activity {
            phase: "weight gradients",
            lane: 1,
            start,
            duration: computed - start,
        });
        spans.push(Activity {
            phase: "gradient sums",
            lane: 1,
            start: computed,
            duration: computed.elapsed(),
        });
    }
    Ok(spans)
}

impl<'a> Chain<'a, '_> {
    /// Returns the exponent of the gradient that leaves the classifier.
    fn run(mut self, pass: &Pass, tape: &Tape, weight: f32) -> Result<i32> {
        let program = &self.blueprint.program;
        let mut gradient = self.classifier(pass, tape)?;
        if let Some(rows) = &program.token_rows {
            let probabilities = self.buffers.classified.iter().map(|results| &results[3]);
            let addend =
                token_rows::classifier_gradient(self.blueprint, pass, tape, probabilities)?;
            self.parameters[&rows.classifier].accumulate_from_host(&addend, weight);
        }
        self.finishing = self.unfinished.finish(Stage::Classifier);
        let exponent = gradient.scale.exponent;
        for index in (self.blueprint.first_trained_call()..program.calls.len()).rev() {
            gradient = self.call(index, tape, &gradient)?;
        }
        self.hand_over(None, Vec::new())?;
        if let Some(embedding) = program.trained_embedding() {
            let rows: Vec<_> = pass.tokens.iter().map(|&id| program.trained_row(id)).collect();
            self.parameters[&embedding].accumulate_rows(&rows, &gradient, weight)?;
        }
        self.finishing = self.unfinished.finish(Stage::Embedding);
        self.finish();
        Ok(exponent)
    }

    fn classifier(&mut self, pass: &Pass, tape: &Tape) -> Result<Stored> {
        let (blueprint, buffers) = (self.blueprint, self.buffers);
        let (id, hidden) =
            (blueprint.program.classifier, &tape.hidden[blueprint.program.calls.len()]);
        let kernel =
            blueprint.classifier.backward.expect("a training blueprint has a backward classifier");
        // Zeros can be stored at any exponent, and a high one never holds a sum down.
        let mut gradient =
            Stored { buffer: buffers.zeros.clone(), scale: Scale { exponent: 100, peak: 0.0 } };
        for (index, weight) in self.parameters[&id].shards.iter().enumerate() {
            let site = Site { index, name: "the classifier" };
            buffers.shares.fill(|_, token| tape.shares[index][token] * GRADIENT_SCALE.factor())?;
            let (probabilities, shares) = (
                buffers.classified[index][3].unscaled(1.0),
                buffers.shares.unscaled(GRADIENT_SCALE.factor()),
            );
            let mut results = pass.with_targets(&buffers.targets, index, |targets| {
                self.link(kernel, site, &[probabilities, shares, targets, weight.clone(), gradient])
            })?;
            // What remains is the gradient of the logits, if the side needs it.
            gradient = results.remove(0);
            results.push(hidden.clone());
            let job = blueprint.classifier.side.map(|kernel| Job {
                kernel,
                site,
                operands: results,
                sums: vec![(id, index)],
            });
            self.hand_over(job, Vec::new())?;
        }
        Ok(gradient)
    }

    fn call(&mut self, index: usize, tape: &Tape, gradient: &Stored) -> Result<Stored> {
        let call = &self.blueprint.program.calls[index];
        let backward = self.blueprint.layer_of(call).backward.as_ref();
        let backward = backward.expect("a trained call has a backward pass");
        let inputs: Vec<Stored> = std::iter::once(tape.hidden[index].clone())
            .chain(weights_of(call, self.parameters))
            .collect();
        let fetch = |operand: &Operand| match *operand {
            Operand::Gradient => gradient.clone(),
            Operand::Input(input) => inputs[input].clone(),
            Operand::Saved(output) => tape.results[index][output].clone(),
        };
        let mut operands: Vec<Stored> = backward.derivative.operands.iter().map(fetch).collect();
        let site = Site { index, name: &call.name };
        let mut results = self.link(backward.chain, site, &operands)?;
        operands.extend(results.drain(1..));

        let sums =
            backward.derivative.trained.iter().map(|input| (call.params[input - 1], 0)).collect();
        let finishing = self.unfinished.finish(Stage::Call(index));
        self.hand_over(
            backward.side.map(|kernel| Job { kernel, site, operands, sums }),
            finishing,
        )?;
        Ok(results.remove(0))
    }

    /// Runs a kernel of the chain into the buffers whose turn it is.
    fn link(&mut self, kernel: usize, site: Site<'_>, operands: &[Stored]) -> Result<Vec<Stored>> {
        self.turn += 1;
        let mut results = vec![self.buffers.gradients[self.turn % 3].clone()];
        results.extend_from_slice(&self.buffers.handed[kernel][self.turn % 2]);
        self.kernels[kernel].run(site, operands, &results)
    }

    /// Waits for the job before, and starts this one.
    fn hand_over(&mut self, job: Option<Job<'a>>, finishing: Vec<ParamId>) -> Result<()> {
        self.jobs.send(job).map_err(|_| Error::Device("the weight gradients failed".into()))?;
        self.finish();
        self.finishing = finishing;
        Ok(())
    }

    fn finish(&mut self) {
        for id in self.finishing.drain(..) {
            (self.lend)(id, self.parameters[&id].lend_gradient());
        }
    }
}
