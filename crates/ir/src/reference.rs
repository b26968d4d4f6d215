//! The f64 interpreter as a device, so that any test can swap it for a real one.

use crate::interpret::{self, Rows, add_scaled, log_sum_exp, product, softmax};
use crate::{
    BackwardPass, Batch, Call, Decoder, Derivative, Device, Executable, GradientSum, Loan, Operand,
    Optimizer, ParamId, Placement, Plan, Program, Result, Slot, Stage, Type, Unfinished, Update,
    Weights, Workload,
};

/// Runs programs in f64 with no cache, no fusion and no threads.
#[derive(Clone, Copy, Debug)]
pub struct Reference;

impl Device for Reference {
    fn name(&self) -> String {
        "reference".into()
    }

    fn plan(&self, program: &Program, _: &Workload) -> Result<Plan> {
        let elements: usize = program.params.iter().map(crate::Param::elements).sum();
        Ok(Plan { memory: vec![("state", 4 * 8 * elements as u64)], ..Plan::default() })
    }

    fn load(
        &self,
        program: &Program,
        workload: &Workload,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Executable>> {
        let model = Model::new(program, weights)?;
        let zeros: Vec<Vec<f64>> =
            model.weights.iter().map(|weight| vec![0.0; weight.len()]).collect();
        Ok(Box::new(Trainer {
            derivatives: program.derivatives(workload.recompute),
            workload: *workload,
            gradients: zeros.clone(),
            moments: [zeros.clone(), zeros],
            model,
        }))
    }

    fn load_decoder(
        &self,
        program: &Program,
        capacity: usize,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(Uncached {
            model: Model::new(program, weights)?,
            tokens: Vec::new(),
            capacity,
        }))
    }
}

struct Model {
    program: Program,
    weights: Vec<Vec<f64>>,
}

impl Model {
    fn new(program: &Program, source: &dyn Weights) -> Result<Self> {
        program.verify()?;
        let read = |(id, param): (ParamId, &crate::Param)| {
            let mut weight = vec![0.0; param.elements()];
            source.read(id, &mut weight)?;
            Ok(weight.into_iter().map(f64::from).collect())
        };
        let weights = program.each_param().map(read).collect::<Result<_>>()?;
        let mut model = Self { program: program.clone(), weights };
        model.place_token_rows();
        Ok(model)
    }

    fn place_token_rows(&mut self) {
        for (table, rows) in self.program.tables_with_rows() {
            let rows = self.weights[rows.0].clone();
            self.program.place_token_rows(&rows, &mut self.weights[table.0]);
        }
    }

    fn embed(&self, tokens: &[u32]) -> Vec<f64> {
        let (table, width) = (&self.weights[self.program.embedding.0], self.program.width());
        tokens
            .iter()
            .flat_map(|&token| &table[token as usize * width..][..width])
            .copied()
            .collect()
    }

    fn inputs(&self, call: &Call, hidden: Vec<f64>) -> Vec<Vec<f64>> {
        std::iter::once(hidden)
            .chain(call.params.iter().map(|id| self.weights[id.0].clone()))
            .collect()
    }

    fn wide<'a>(&self, data: &'a [f64]) -> Rows<'a> {
        Rows::new(data, Type::Activation(self.program.width()))
    }

    fn classifier(&self) -> Rows<'_> {
        self.wide(&self.weights[self.program.classifier.0])
    }

    fn logits(&self, tokens: &[u32], positions: &[u32]) -> Vec<f64> {
        let hidden = self.program.calls.iter().fold(self.embed(tokens), |hidden, call| {
            let function = &self.program.functions[call.function];
            interpret::run(function, self.inputs(call, hidden), positions).remove(0)
        });
        product(self.wide(&hidden), false, self.classifier(), true)
    }

    fn loss(&self, logits: &[f64], targets: &[u32]) -> f64 {
        let rows = logits.chunks(self.program.vocabulary()).zip(targets);
        let trained = rows.filter(|&(_, &target)| target != Batch::UNTRAINED);
        trained.map(|(row, &target)| log_sum_exp(row) - row[target as usize]).sum()
    }
}

/// What one call read and wrote in the forward pass.
struct Taped {
    inputs: Vec<Vec<f64>>,
    outputs: Vec<Vec<f64>>,
}

struct Trainer {
    model: Model,
    workload: Workload,
    derivatives: Vec<Derivative>,
    gradients: Vec<Vec<f64>>,
    moments: [Vec<Vec<f64>>; 2],
}

impl Trainer {
    fn trained(&self) -> Vec<ParamId> {
        let params = self.model.program.each_param();
        params.filter(|(_, param)| param.trainable).map(|(id, _)| id).collect()
    }

    /// Returns the loss and the gradient of `hidden`, and adds to that of the classifier.
    fn classify(&mut self, hidden: &[f64], targets: &[u32], weight: f64) -> (f64, Vec<f64>) {
        let (model, vocabulary) = (&self.model, self.model.program.vocabulary());
        let logits = product(model.wide(hidden), false, model.classifier(), true);
        let mut d_logits = vec![0.0; logits.len()];
        for ((gradient, row), &target) in
            d_logits.chunks_mut(vocabulary).zip(logits.chunks(vocabulary)).zip(targets)
        {
            if target != Batch::UNTRAINED {
                add_scaled(gradient, weight, &softmax(row));
                gradient[target as usize] -= weight;
            }
        }
        let d_logits = Rows::new(&d_logits, Type::Activation(vocabulary));
        let d_classifier = product(d_logits, true, model.wide(hidden), false);
        if let Some(id) = model.program.trained_classifier() {
            add_rows(&model.program, 0.., &d_classifier, &mut self.gradients[id.0]);
        }
        (model.loss(&logits, targets), product(d_logits, false, model.classifier(), false))
    }

    /// Takes the `gradient` of the last hidden state back through the calls and the embedding.
    fn backward(&mut self, batch: &Batch, tape: Vec<Taped>, mut gradient: Vec<f64>) {
        let program = &self.model.program;
        for (call, Taped { inputs, outputs }) in program.calls.iter().zip(tape).rev() {
            let derivative = &self.derivatives[call.function];
            let fetch = |operand: &Operand| match *operand {
                Operand::Gradient => gradient.clone(),
                Operand::Input(index) => inputs[index].clone(),
                Operand::Saved(index) => outputs[index].clone(),
            };
            let operands = derivative.operands.iter().map(fetch).collect();
            let mut results = interpret::run(&derivative.backward, operands, &batch.positions);
            gradient = results.remove(0);
            for (input, result) in derivative.trained.iter().zip(results) {
                add_scaled(&mut self.gradients[call.params[input - 1].0], 1.0, &result);
            }
        }
        if let Some(id) = program.trained_embedding() {
            add_rows(program, batch.tokens.iter().copied(), &gradient, &mut self.gradients[id.0]);
        }
    }
}

/// Adds a row of `rows` for each of `tokens` to the gradient of that token's row, if it trains.
fn add_rows(program: &Program, tokens: impl Iterator<Item = u32>, rows: &[f64], sums: &mut [f64]) {
    for (row, token) in rows.chunks(program.width()).zip(tokens) {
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
        let table = match slot {
            Slot::Weight(_) => &mut self.model.weights,
            Slot::Gradient(_) => &mut self.gradients,
            Slot::FirstMoment(_) => &mut self.moments[0],
            Slot::SecondMoment(_) => &mut self.moments[1],
        };
        table[slot.param().0] = data.iter().copied().map(f64::from).collect();
        self.model.place_token_rows();
        Ok(())
    }

    fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()> {
        slot.check(&self.model.program, &self.workload, into.len())?;
        let table = match slot {
            Slot::Weight(_) => &self.model.weights,
            Slot::Gradient(_) => &self.gradients,
            Slot::FirstMoment(_) => &self.moments[0],
            Slot::SecondMoment(_) => &self.moments[1],
        };
        into.iter_mut().zip(&table[slot.param().0]).for_each(|(out, &x)| *out = x as f32);
        Ok(())
    }

    fn evaluate(&mut self, batch: &Batch) -> Result<f64> {
        batch.check(&self.workload, self.model.program.vocabulary())?;
        Ok(self.model.loss(&self.model.logits(&batch.tokens, &batch.positions), &batch.targets))
    }

    fn accumulate(
        &mut self,
        batch: &Batch,
        weight: f32,
        sum: Option<&mut dyn GradientSum>,
    ) -> Result<f64> {
        batch.check(&self.workload, self.model.program.vocabulary())?;
        let mut hidden = self.model.embed(&batch.tokens);
        let mut tape = Vec::new();
        for call in &self.model.program.calls {
            let inputs = self.model.inputs(call, hidden);
            let forward = &self.derivatives[call.function].forward;
            let outputs = interpret::run(forward, inputs.clone(), &batch.positions);
            hidden = outputs[0].clone();
            tape.push(Taped { inputs, outputs });
        }
        let (loss, gradient) = self.classify(&hidden, &batch.targets, weight.into());
        self.backward(batch, tape, gradient);
        if let Some(sum) = sum {
            let program = &self.model.program;
            let mut gradients: Vec<_> = self.gradients.iter_mut().map(Vec::as_mut_slice).collect();
            let pass: BackwardPass<'_, '_> = Box::new(|lend| {
                for id in Unfinished::new(program).finish(Stage::Embedding) {
                    let values = std::mem::take(&mut gradients[id.0]);
                    lend(
                        id,
                        Box::new(LentGradient { values, columns: program.param(id).ty.width() }),
                    );
                }
                Ok(())
            });
            sum.during(program, pass)?;
        }
        Ok(loss)
    }

    fn gradient_norm(&mut self) -> Result<f64> {
        let gradients = self.trained().into_iter().flat_map(|id| &self.gradients[id.0]);
        Ok(gradients.map(|x| x * x).sum::<f64>().sqrt())
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        let optimizer = self.workload.optimizer.unwrap_or(Optimizer::Sgd);
        for id in self.trained() {
            let update = self.model.program.update_of(id, optimizer, update);
            let rate = f64::from(update.learning_rate);
            let decays = matches!(self.model.program.param(id).ty, Type::Matrix(..));
            let decay = if decays { f64::from(update.weight_decay) } else { 0.0 };
            for (index, weight) in self.model.weights[id.0].iter_mut().enumerate() {
                let gradient = std::mem::take(&mut self.gradients[id.0][index])
                    * f64::from(update.gradient_scale);
                let direction = match optimizer {
                    Optimizer::Sgd => gradient,
                    Optimizer::AdamW { betas, epsilon } => {
                        let mut average = |which: usize, sample: f64| {
                            let beta = f64::from(betas[which]);
                            let moment = &mut self.moments[which][id.0][index];
                            *moment = beta * *moment + (1.0 - beta) * sample;
                            *moment / (1.0 - beta.powf(update.step as f64))
                        };
                        let mean = average(0, gradient);
                        let square = average(1, gradient * gradient);
                        mean / (square.sqrt() + f64::from(epsilon))
                    }
                };
                *weight -= rate * (direction + decay * *weight);
            }
        }
        self.model.place_token_rows();
        Ok(())
    }

    fn placement(&self) -> Vec<Placement> {
        Vec::new()
    }
}

/// Decodes by running the whole sequence again, which is what a KV cache must agree with.
struct Uncached {
    model: Model,
    tokens: Vec<u32>,
    capacity: usize,
}

impl Decoder for Uncached {
    fn feed(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<()> {
        let vocabulary = self.model.program.vocabulary();
        crate::check_feed(tokens, logits, self.tokens.len(), self.capacity, vocabulary)?;
        self.tokens.extend(tokens);
        let all =
            self.model.logits(&self.tokens, &(0..self.tokens.len() as u32).collect::<Vec<_>>());
        let last = &all[all.len() - logits.len()..];
        logits.iter_mut().zip(last).for_each(|(out, &x)| *out = x as f32);
        Ok(())
    }

    fn position(&self) -> usize {
        self.tokens.len()
    }

    fn truncate(&mut self, position: usize) {
        self.tokens.truncate(position);
    }
}
