//! The passes that work on a whole schedule.

use std::collections::HashMap;

use super::{Action, Callee, Schedule, Step, ValueId};
use crate::{Function, Type, Value, passes};

/// Which activations share memory, from [`Schedule::place`].
#[derive(Clone, Debug)]
pub struct Buffers {
    /// The type of each buffer.
    pub types: Vec<Type>,
    /// By value: its buffer. A parameter has none.
    pub of_value: Vec<Option<usize>>,
}

impl Schedule {
    /// Runs one of [`passes`] on every function. It must keep the inputs and the outputs.
    pub fn map_functions(mut self, pass: impl Fn(&Function) -> Function) -> Self {
        self.functions = self.functions.iter().map(pass).collect();
        self
    }

    /// Makes the weight gradients of each backward call a step of their own, by [`passes::split`].
    /// Such a step has no results, so a device can run it beside the steps that follow.
    pub fn split(mut self) -> Self {
        let mut second_halves = HashMap::new();
        for index in 0..self.functions.len() {
            if self.calls_of(index).any(Step::trains) {
                let backward = &self.functions[index];
                let layer = backward.name().strip_suffix("_backward").unwrap_or(backward.name());
                let [first, second] = passes::split(backward, &format!("{layer}_weight_grads"));
                self.functions[index] = first;
                second_halves.insert(index, self.functions.len());
                self.functions.push(second);
            }
        }
        for step in std::mem::take(&mut self.steps) {
            let Some(callee) = step.callee().filter(|_| step.trains()) else {
                self.steps.push(step);
                continue;
            };
            let second = second_halves[&callee.function];
            let first = &self.functions[callee.function];
            let passed = first.types_of(&first.outputs()[step.results.len()..]);
            let action = Action::Call(Callee { trained: Vec::new(), ..callee.clone() });
            let passed = self.push(action, step.operands.clone(), &passed);
            self.steps.last_mut().expect("just pushed").results.splice(..0, step.results.clone());
            let operands = [step.operands.clone(), passed].concat();
            self.call(Callee { function: second, ..callee.clone() }, operands);
        }
        self
    }

    /// Inlines the calls of a forward pass into at most `most` functions, each called once. That
    /// suits a device which compiles weights in, so that layers cannot share programs. A function
    /// takes its activations first, and then its parameters.
    pub fn join(self, most: usize, name: &str) -> Self {
        let calls = self.first_call()..self.steps.len() - 1;
        let length = calls.len().div_ceil(most).max(1);
        let last_uses = self.last_uses();
        let (mut functions, mut steps) = (Vec::new(), self.steps[..calls.start].to_vec());
        for start in calls.clone().step_by(length) {
            let end = calls.end.min(start + length);
            let group = &self.steps[start..end];
            let read = group.iter().flat_map(|step| &step.operands).copied();
            let mut operands: Vec<ValueId> =
                read.filter(|&value| value < group[0].results[0]).collect();
            operands.sort_by_key(|&value| (!self.types[value].is_activation(), value));
            operands.dedup();
            let made = group.iter().flat_map(|step| &step.results).copied();
            let results: Vec<ValueId> = made.filter(|&value| last_uses[value] >= end).collect();

            let types: Vec<Type> = operands.iter().map(|&value| self.types[value]).collect();
            let mut function = Function::new(format!("{name}_{}", functions.len()), &types);
            let mut renamed: HashMap<ValueId, Value> =
                operands.iter().copied().zip(function.inputs().to_vec()).collect();
            let mut names = Vec::new();
            for step in group {
                let callee =
                    step.callee().expect("only calls lie between the embedding and the score");
                let arguments: Vec<Value> =
                    step.operands.iter().map(|value| renamed[value]).collect();
                let outputs = function.inline(&self.functions[callee.function], &arguments);
                renamed.extend(step.results.iter().copied().zip(outputs));
                names.push(callee.name.as_str());
            }
            let outputs: Vec<Value> = results.iter().map(|value| renamed[value]).collect();
            let (index, name) = (functions.len(), names.join(" or "));
            functions.push(function.extract(function.name(), function.inputs(), &outputs));
            let callee = Callee { function: index, call: index, name, trained: Vec::new() };
            steps.push(Step { action: Action::Call(callee), operands, results });
        }
        steps.push(self.steps[calls.end].clone());
        Self { functions, types: self.types, steps }
    }

    /// By value: the index of the last step that reads or defines it.
    pub fn last_uses(&self) -> Vec<usize> {
        let mut last_uses = vec![0; self.types.len()];
        for (index, step) in self.steps.iter().enumerate() {
            step.operands.iter().chain(&step.results).for_each(|&value| last_uses[value] = index);
        }
        last_uses
    }

    /// Gives each activation a buffer, which an activation of the same type takes over once it is
    /// no longer read. A step for which `runs_beside` holds goes on reading its operands until the
    /// next such step has begun.
    pub fn place(&self, runs_beside: impl Fn(&Step) -> bool) -> Buffers {
        let mut free_after = self.last_uses();
        let mut next_beside = usize::MAX;
        let beside = self.steps.iter().enumerate().filter(|(_, step)| runs_beside(step));
        for (index, step) in beside.rev() {
            for &value in &step.operands {
                free_after[value] = free_after[value].max(next_beside);
            }
            next_beside = index;
        }
        let mut buffers = Buffers { types: Vec::new(), of_value: vec![None; self.types.len()] };
        // By buffer: the step after which its present value is no longer read.
        let mut taken_until: Vec<usize> = Vec::new();
        for (index, step) in self.steps.iter().enumerate() {
            for &value in &step.results {
                let ty = self.types[value];
                let is_free =
                    |&buffer: &usize| buffers.types[buffer] == ty && taken_until[buffer] < index;
                let buffer = (0..taken_until.len()).find(is_free).unwrap_or_else(|| {
                    buffers.types.push(ty);
                    taken_until.push(0);
                    taken_until.len() - 1
                });
                taken_until[buffer] = free_after[value];
                buffers.of_value[value] = Some(buffer);
            }
        }
        buffers
    }
}
