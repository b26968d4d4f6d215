//! The trainer as the rest of the program sees it.

use anetrain_ir::{
    Activity, Batch, Dropout, Executable, GradientSum, Placement, Result, Slot, TopK, Update,
    cross_entropy, take_forward,
};

use super::Trainer;
use crate::kernel::Kernel;
use crate::parameters::Parameter;
use crate::train::backward::TokenWeights;
use crate::train::forward::Tape;
use crate::train::group::Request;
use crate::train::kernels;
use crate::train::state::State;
use crate::train::token_rows::RowsInTable;

impl Executable for Trainer {
    fn write(&mut self, slot: Slot, data: &[f32]) -> Result<()> {
        self.check(slot, data.len())?;
        self.kept = None;
        self.parameters.get_mut(&slot.param()).expect("the slot was checked").write(slot, data)?;
        for rows in &mut self.token_rows {
            if slot == Slot::Weight(rows.table) {
                *rows = RowsInTable::new(rows.table, rows.rows, &self.parameters)?;
            } else if slot != Slot::Weight(rows.rows) {
                continue;
            }
            rows.refresh(&self.schedule, &mut self.parameters)?;
        }
        Ok(())
    }

    fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()> {
        self.check(slot, into.len())?;
        self.parameters[&slot.param()].read(slot, into)
    }

    fn score(&mut self, batch: &Batch) -> Result<&[f64]> {
        self.score_choices(batch, &batch.targets)
    }

    fn forward(&mut self, batch: &Batch) -> Result<&[f64]> {
        self.forward_choices(batch, &batch.targets)
    }

    fn score_choices(&mut self, batch: &Batch, choices: &[u32]) -> Result<&[f64]> {
        self.score_groups(Request::new(batch, choices))?;
        Ok(&self.log_probabilities)
    }

    fn likeliest(&mut self, batch: &Batch, wanted: TopK) -> Result<Vec<(u32, f32)>> {
        wanted.check(self.schedule.program.vocabulary())?;
        self.score_groups(Request {
            likeliest: Some(wanted),
            ..Request::new(batch, &batch.targets)
        })
    }

    fn set_dropout(&mut self, dropout: Dropout) {
        self.dropout = dropout;
    }

    fn forward_choices(&mut self, batch: &Batch, choices: &[u32]) -> Result<&[f64]> {
        let groups = self.groups_to_train(batch, choices)?;
        let tape = groups.iter().try_fold(Tape::default(), |_, group| self.forward_group(group))?;
        self.kept = Some((groups, tape));
        Ok(&self.log_probabilities)
    }

    fn backward(&mut self, weights: &[f32], sum: Option<&mut dyn GradientSum>) -> Result<()> {
        let (groups, mut tape) = take_forward(&mut self.kept, weights, &self.log_probabilities)?;
        match &groups[..] {
            [group] => {
                self.backward_group(group, &mut tape, TokenWeights::new(weights, group), sum)
            }
            // The buffers hold one group's activations, so each repeats its forward pass.
            _ => self.train_groups(&groups, weights, sum),
        }
    }

    fn accumulate(
        &mut self,
        batch: &Batch,
        weight: f32,
        sum: Option<&mut dyn GradientSum>,
    ) -> Result<f64> {
        let groups = self.groups_to_train(batch, &batch.targets)?;
        self.train_groups(&groups, &vec![weight; batch.tokens.len()], sum)?;
        Ok(cross_entropy(&self.log_probabilities))
    }

    fn gradient_norm(&mut self) -> Result<f64> {
        self.schedule.workload.trains()?;
        self.timed("optimizer", |trainer| {
            let trained = trainer.parameters.values().filter(|parameter| parameter.is_trained());
            Ok(trained.map(Parameter::gradient_squares).sum::<Result<f64>>()?.sqrt())
        })
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        let optimizer = self.schedule.workload.trains()?;
        self.kept = None;
        self.timed("optimizer", |trainer| {
            let Self { schedule, parameters, .. } = trainer;
            // The work itself waits for the next forward pass, to run beside it.
            for (&id, parameter) in parameters.iter_mut().filter(|(_, it)| it.is_trained()) {
                parameter.begin_update(schedule.program.update_of(id, optimizer, update))?;
            }
            trainer.place_token_rows()
        })
    }

    fn save_state(&self) -> Vec<u8> {
        self.state().to_bytes()
    }

    fn restore_state(&mut self, state: &[u8]) -> Result<()> {
        if let Some(state) = State::parse(state) {
            let trains = self.schedule.workload.optimizer.is_some();
            if let Some(shape) =
                state.shape.as_ref().filter(|&shape| trains && *shape != self.schedule.shape)
            {
                self.reshape(shape.clone())?;
            }
            self.return_to(&state);
            self.place_weight_grads(state.weight_grads_on_cpu);
        }
        Ok(())
    }

    fn loss_scale(&self) -> Option<f64> {
        self.loss_scale
    }

    fn placement(&self) -> Vec<Placement> {
        let mut parts = kernels::main_placement(&self.schedule, &self.main, &self.host_calls);
        parts.extend(self.side.iter().flat_map(Kernel::placement));
        parts.extend(self.schedule.host_placement());
        parts
    }

    fn take_checked_error(&mut self) -> Option<f64> {
        self.checked_error.take()
    }

    fn take_activity(&mut self, into: &mut Vec<Activity>) {
        into.clear();
        into.append(&mut self.activity);
    }

    fn take_notices(&mut self) -> Vec<String> {
        self.engine.take_notices()
    }
}
