//! The f64 interpreter as a device, so that any test can swap it for a real one.

use std::collections::HashMap;

use crate::interpret::{self, Rows, add_scaled, log_sum_exp, product, softmax};
use crate::{
    Action, BackwardPass, Batch, Callee, Decoder, Device, Dropout, Executable, GradientSum,
    Highest, Loan, Optimizer, Param, ParamId, Placement, Plan, Program, Result, Schedule, Slot,
    Step, TopK, Type, Update, Weights, Workload, take_forward,
};

/// Runs programs in f64 with no cache, no fusion and no threads.
#[derive(Clone, Copy, Debug)]
pub struct Reference;

impl Device for Reference {
    fn name(&self) -> String {
        "reference".into()
    }

    fn plan(&self, program: &Program, _: &Workload) -> Result<Plan> {
        let elements: usize = program.params.iter().map(Param::elements).sum();
        Ok(Plan { memory: vec![("state", 4 * 8 * elements as u64)], ..Plan::default() })
    }

    fn load(
        &self,
        program: &Program,
        workload: &Workload,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Executable>> {
        program.verify()?;
        let model = Interpreter::new(program, weights, Schedule::of(program, workload))?;
        let (workload, slots) = (*workload, HashMap::new());
        let (log_probabilities, dropout) = (Vec::new(), Dropout::default());
        Ok(Box::new(Trainer { model, workload, slots, log_probabilities, dropout, kept: None }))
    }

    fn load_decoder(
        &self,
        program: &Program,
        capacity: usize,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Decoder>> {
        program.verify()?;
        let model = Interpreter::new(program, weights, Schedule::forward(program))?;
        Ok(Box::new(Uncached {
            model,
            sequences: vec![Vec::new(); crate::MOST_SEQUENCES],
            capacity,
        }))
    }
}

struct Interpreter {
    program: Program,
    schedule: Schedule,
    /// Every value of the schedule: the weights, and the activations of the last pass.
    values: Vec<Vec<f64>>,
    /// That of the last pass.
    dropout: Dropout,
}

impl Interpreter {
    fn new(program: &Program, source: &dyn Weights, schedule: Schedule) -> Result<Self> {
        let mut values = vec![Vec::new(); schedule.types.len()];
        for (id, param) in program.each_param() {
            let (mut words, mut weight) = (Vec::new(), vec![0.0; param.elements()]);
            source.read_words(id, param, &mut |block| words.extend(block))?;
            param.storage.widen(&words, &mut weight);
            values[id.0] = weight.into_iter().map(f64::from).collect();
        }
        let mut model =
            Self { program: program.clone(), schedule, values, dropout: Dropout::default() };
        model.place_token_rows();
        Ok(model)
    }

    fn place_token_rows(&mut self) {
        for (table, rows) in self.program.tables_with_rows() {
            let rows = self.values[rows.0].clone();
            self.program.place_token_rows(&rows, &mut self.values[table.0]);
        }
    }

    fn rows(&self, value: usize) -> Rows<'_> {
        Rows::new(&self.values[value], self.schedule.types[value])
    }

    /// Sets the results of a call, and returns its outputs after those.
    fn call(&mut self, step: &Step, callee: &Callee, positions: &[u32]) -> Vec<Vec<f64>> {
        let operands = step.operands.iter().map(|&value| self.values[value].clone()).collect();
        let mut outputs =
            interpret::run(&self.schedule.functions[callee.function], operands, positions);
        for (&value, output) in step.results.iter().zip(outputs.drain(..step.results.len())) {
            self.values[value] = output;
        }
        outputs
    }

    fn mask(&mut self, number: usize, value: usize, tokens: usize) {
        let (dropout, width) = (self.dropout, self.schedule.types[value].width());
        let factor = |at| dropout.factor(dropout.token_key(number, at / width), at % width).into();
        self.values[value] = (0..tokens * width).map(factor).collect();
    }

    /// Runs the forward pass, and returns every token's logits.
    fn logits(&mut self, tokens: &[u32], positions: &[u32]) -> Vec<f64> {
        for step @ Step { action, operands, results } in &self.schedule.steps.clone() {
            match action {
                Action::Embed => {
                    let (table, width) =
                        (&self.values[operands[0]], self.schedule.types[operands[0]].width());
                    let row = |&token: &u32| &table[token as usize * width..][..width];
                    self.values[results[0]] = tokens.iter().flat_map(row).copied().collect();
                }
                &Action::Mask(number) => self.mask(number, results[0], tokens.len()),
                Action::Call(callee) => drop(self.call(step, callee, positions)),
                Action::Score => {
                    let logits =
                        product(self.rows(operands[0]), false, self.rows(operands[1]), true);
                    let Some(cap) = self.program.logit_cap.map(f64::from) else { return logits };
                    return logits.into_iter().map(|logit| cap * (logit / cap).tanh()).collect();
                }
                Action::ScoreGrad | Action::EmbedGrad(_) | Action::Finish(_) => break,
            }
        }
        unreachable!("a forward pass ends with the score")
    }
}

struct Trainer {
    model: Interpreter,
    workload: Workload,
    /// The gradients and the optimizer's state. One that is absent is zero.
    slots: HashMap<Slot, Vec<f64>>,
    log_probabilities: Vec<f64>,
    dropout: Dropout,
    /// The batch and choices of the last forward pass, until a backward pass can no longer follow.
    kept: Option<(Batch, Vec<u32>)>,
}

impl Trainer {
    fn slot(&mut self, slot: Slot) -> &mut Vec<f64> {
        let elements = self.model.program.param(slot.param()).elements();
        match slot {
            Slot::Weight(id) => &mut self.model.values[id.0],
            Slot::Gradient(_) | Slot::State(..) => {
                self.slots.entry(slot).or_insert_with(|| vec![0.0; elements])
            }
        }
    }

    fn classify(&mut self, batch: &Batch, choices: &[u32], dropout: Dropout) -> Result<&[f64]> {
        let vocabulary = self.model.program.vocabulary();
        let count = batch.check_choices(choices, &self.workload, vocabulary)?;
        (self.model.dropout, self.kept) = (dropout, None);
        let logits = self.model.logits(&batch.tokens, &batch.positions);
        let of_choice = |(index, &id): (usize, &u32)| {
            let row = &logits[index / count * vocabulary..][..vocabulary];
            let is_scored = batch.targets[index / count] != Batch::UNTRAINED;
            if is_scored { row[id as usize] - log_sum_exp(row) } else { 0.0 }
        };
        self.log_probabilities = choices.iter().enumerate().map(of_choice).collect();
        Ok(&self.log_probabilities)
    }

    /// Updates the optimizer's state, and returns what the learning rate multiplies.
    fn direction(&mut self, id: ParamId, gradient: Vec<f64>, step: u64) -> Result<Vec<f64>> {
        let program = &self.model.program;
        let (optimizer, ty) =
            (program.optimizer_of(id, self.workload.trains()?), program.param(id).ty);
        let mut average = |name, beta: f32, samples: &[f64]| {
            let moments = self.slot(Slot::State(id, name));
            *moments = blend(samples, moments, beta.into());
            moments.clone()
        };
        Ok(match optimizer {
            Optimizer::Sgd => gradient,
            Optimizer::AdamW { betas, epsilon } => {
                let squares: Vec<f64> = gradient.iter().map(|x| x * x).collect();
                let means = average("first_moment", betas[0], &gradient);
                let squares = average("second_moment", betas[1], &squares);
                let [first, second] = betas.map(|beta| 1.0 - f64::from(beta).powf(step as f64));
                let ratio = |(mean, square): (f64, f64)| {
                    mean / first / ((square / second).sqrt() + f64::from(epsilon))
                };
                means.into_iter().zip(squares).map(ratio).collect()
            }
            Optimizer::Muon { momentum, .. } => {
                let mean = average("momentum", momentum, &gradient);
                orthogonalized(&blend(&gradient, &mean, momentum.into()), ty)
            }
        })
    }

    /// Runs the backward pass from the gradient of the logits. Returns the trained parameters in
    /// the order in which they were finished.
    fn run_backward(&mut self, batch: &Batch, d_logits: Rows<'_>) -> Vec<ParamId> {
        let (program, mut finished) = (&self.model.program.clone(), Vec::new());
        for step @ Step { action, operands, results } in &self.model.schedule.halves().1.to_vec() {
            match *action {
                Action::ScoreGrad => {
                    let [hidden, table] = [0, 1].map(|index| self.model.rows(operands[index]));
                    let d_table = product(d_logits, true, hidden, false);
                    self.model.values[results[0]] = product(d_logits, false, table, false);
                    if let Some(id) = program.trained_classifier() {
                        add_rows(program, id, 0.., &d_table, self.slot(Slot::Gradient(id)));
                    }
                }
                Action::Mask(number) => self.model.mask(number, results[0], batch.tokens.len()),
                Action::Call(ref callee) => {
                    let gradients = self.model.call(step, callee, &batch.positions);
                    for (&id, gradient) in callee.trained.iter().zip(gradients) {
                        add_scaled(self.slot(Slot::Gradient(id)), 1.0, &gradient);
                    }
                }
                Action::EmbedGrad(id) => {
                    let rows = self.model.values[operands[0]].clone();
                    let tokens = batch.tokens.iter().copied();
                    add_rows(program, id, tokens, &rows, self.slot(Slot::Gradient(id)));
                }
                Action::Finish(id) => finished.push(id),
                Action::Embed | Action::Score => unreachable!("a forward step"),
            }
        }
        finished
    }
}

fn blend(from: &[f64], to: &[f64], share: f64) -> Vec<f64> {
    from.iter().zip(to).map(|(from, to)| (1.0 - share) * from + share * to).collect()
}

/// Muon's update, with the Gram matrix always on the left.
fn orthogonalized(update: &[f64], ty: Type) -> Vec<f64> {
    let (rows, columns) = ty.dims(0);
    let norm = update.iter().map(|x| x * x).sum::<f64>().sqrt().max(Optimizer::SMALLEST_NORM);
    let mut x: Vec<f64> = update.iter().map(|x| x / norm).collect();
    let [a, b, c] = Optimizer::NEWTON_SCHULZ.map(f64::from);
    for _ in 0..Optimizer::NEWTON_SCHULZ_STEPS {
        let gram = product(Rows::new(&x, ty), false, Rows::new(&x, ty), true);
        let gram = Rows::new(&gram, Type::Matrix(rows, rows));
        let once = product(gram, false, Rows::new(&x, ty), false);
        let twice = product(gram, false, Rows::new(&once, ty), false);
        x = (0..x.len()).map(|at| a * x[at] + b * once[at] + c * twice[at]).collect();
    }
    x.into_iter().map(|x| x * Optimizer::muon_gain(rows, columns)).collect()
}

/// Adds a row of `rows` for each of `tokens` to the gradient of that token's row, if it trains.
fn add_rows(
    program: &Program,
    table: ParamId,
    tokens: impl Iterator<Item = u32>,
    rows: &[f64],
    sums: &mut [f64],
) {
    for (row, token) in rows.chunks(program.param(table).ty.width()).zip(tokens) {
        if let Some(index) = program.trained_row(token) {
            add_scaled(&mut sums[index * row.len()..], 1.0, row);
        }
    }
}

struct LentGradient<'a> {
    values: &'a mut [f64],
    columns: usize,
}

impl Loan for LentGradient<'_> {
    fn read(&self, row: usize, into: &mut [f32]) {
        let values = &self.values[row * self.columns..];
        into.iter_mut().zip(values).for_each(|(out, &x)| *out = x as f32);
    }

    fn write(&mut self, row: usize, from: &[f32]) {
        let values = &mut self.values[row * self.columns..];
        values.iter_mut().zip(from).for_each(|(out, &x)| *out = x.into());
    }
}

impl Executable for Trainer {
    fn write(&mut self, slot: Slot, data: &[f32]) -> Result<()> {
        slot.check(&self.model.program, &self.workload, data.len())?;
        *self.slot(slot) = data.iter().copied().map(f64::from).collect();
        self.model.place_token_rows();
        self.kept = None;
        Ok(())
    }

    fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()> {
        slot.check(&self.model.program, &self.workload, into.len())?;
        let values = match slot {
            Slot::Weight(id) => Some(&self.model.values[id.0]),
            Slot::Gradient(_) | Slot::State(..) => self.slots.get(&slot),
        };
        into.fill(0.0);
        into.iter_mut().zip(values.into_iter().flatten()).for_each(|(out, &x)| *out = x as f32);
        Ok(())
    }

    fn score(&mut self, batch: &Batch) -> Result<&[f64]> {
        self.score_choices(batch, &batch.targets)
    }

    fn forward(&mut self, batch: &Batch) -> Result<&[f64]> {
        self.forward_choices(batch, &batch.targets)
    }

    fn score_choices(&mut self, batch: &Batch, choices: &[u32]) -> Result<&[f64]> {
        self.classify(batch, choices, Dropout::default())
    }

    fn forward_choices(&mut self, batch: &Batch, choices: &[u32]) -> Result<&[f64]> {
        self.workload.trains()?;
        self.classify(batch, choices, self.dropout)?;
        self.kept = Some((batch.clone(), choices.to_vec()));
        Ok(&self.log_probabilities)
    }

    fn likeliest(&mut self, batch: &Batch, wanted: TopK) -> Result<Vec<(u32, f32)>> {
        let vocabulary = self.model.program.vocabulary();
        wanted.check(vocabulary)?;
        self.score(batch)?;
        let (logits, mut all) = (self.model.logits(&batch.tokens, &batch.positions), Vec::new());
        let rows = logits.chunks(vocabulary).zip(&batch.targets);
        for (row, _) in rows.filter(|&(_, &target)| target != Batch::UNTRAINED) {
            let mut highest = Highest::new(wanted);
            softmax(row).into_iter().enumerate().for_each(|(id, it)| highest.offer(id, it as f32));
            all.extend(highest.finish()?);
        }
        Ok(all)
    }

    fn set_dropout(&mut self, dropout: Dropout) {
        self.dropout = dropout;
    }

    fn backward(&mut self, weights: &[f32], sum: Option<&mut dyn GradientSum>) -> Result<()> {
        let (batch, choices) = take_forward(&mut self.kept, weights, &self.log_probabilities)?;
        let (vocabulary, cap) = (self.model.program.vocabulary(), self.model.program.logit_cap);
        let logits = self.model.logits(&batch.tokens, &batch.positions);
        let (mut d_logits, count) = (vec![0.0; logits.len()], choices.len() / batch.tokens.len());
        for (index, (&choice, &weight)) in choices.iter().zip(weights).enumerate() {
            let (token, weight) = (index / count, f64::from(weight));
            if batch.targets[token] == Batch::UNTRAINED {
                continue;
            }
            let row = &logits[token * vocabulary..][..vocabulary];
            for (id, probability) in softmax(row).into_iter().enumerate() {
                let slope = cap.map_or(1.0, |cap| 1.0 - (row[id] / f64::from(cap)).powi(2));
                d_logits[token * vocabulary + id] +=
                    weight * slope * (probability - f64::from(id == choice as usize));
            }
        }
        let finished =
            self.run_backward(&batch, Rows::new(&d_logits, Type::Activation(vocabulary)));
        let Some(sum) = sum else { return Ok(()) };

        finished.iter().for_each(|&id| _ = self.slot(Slot::Gradient(id)));
        let program = &self.model.program;
        let mut slots: HashMap<_, _> = self.slots.iter_mut().collect();
        let pass: BackwardPass<'_, '_> = Box::new(|lend| {
            for id in finished {
                let values = slots.remove(&Slot::Gradient(id)).expect("each is finished once");
                lend(id, Box::new(LentGradient { values, columns: program.param(id).ty.width() }));
            }
            Ok(())
        });
        sum.during(program, pass)
    }

    fn gradient_norm(&mut self) -> Result<f64> {
        let params = self.model.program.each_param();
        let gradients = params.filter_map(|(id, _)| self.slots.get(&Slot::Gradient(id))).flatten();
        Ok(gradients.fold(0.0, |squares, x| squares + x * x).sqrt())
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        let (optimizer, program) = (self.workload.trains()?, self.model.program.clone());
        for (id, param) in program.each_param().filter(|(_, param)| param.trainable) {
            let update = program.update_of(id, optimizer, update);
            let decays = matches!(param.ty, Type::Matrix(..));
            let decay = if decays { f64::from(update.weight_decay) } else { 0.0 };
            let mut gradient = std::mem::take(self.slot(Slot::Gradient(id)));
            self.slots.remove(&Slot::Gradient(id));
            gradient.iter_mut().for_each(|x| *x *= f64::from(update.gradient_scale));
            let direction = self.direction(id, gradient, update.step)?;
            for (weight, direction) in self.model.values[id.0].iter_mut().zip(direction) {
                *weight -= f64::from(update.learning_rate) * (direction + decay * *weight);
            }
        }
        self.model.place_token_rows();
        self.kept = None;
        Ok(())
    }

    fn placement(&self) -> Vec<Placement> {
        Vec::new()
    }
}

/// Decodes by running the whole sequence again, which is what a KV cache must agree with.
struct Uncached {
    model: Interpreter,
    sequences: Vec<Vec<u32>>,
    capacity: usize,
}

impl Decoder for Uncached {
    fn most_sequences(&self) -> usize {
        self.sequences.len()
    }

    fn feed_each(&mut self, feeds: &[crate::Feed<'_>], logits: &mut [f32]) -> Result<()> {
        let vocabulary = self.model.program.vocabulary();
        crate::check_feeds(self, feeds, logits, self.capacity, vocabulary)?;
        for (feed, logits) in feeds.iter().zip(logits.chunks_mut(vocabulary)) {
            let tokens = &mut self.sequences[feed.sequence];
            tokens.extend(feed.tokens);
            let all = self.model.logits(tokens, &(0..tokens.len() as u32).collect::<Vec<_>>());
            let last = &all[all.len() - vocabulary..];
            logits.iter_mut().zip(last).for_each(|(out, &x)| *out = x as f32);
        }
        Ok(())
    }

    fn position(&self, sequence: usize) -> usize {
        self.sequences[sequence].len()
    }

    fn truncate(&mut self, sequence: usize, position: usize) {
        self.sequences[sequence].truncate(position);
    }

    fn copy_prefix(&mut self, from: usize, to: usize, tokens: usize) -> Result<()> {
        self.sequences[to] = self.sequences[from].iter().take(tokens).copied().collect();
        Ok(())
    }
}
