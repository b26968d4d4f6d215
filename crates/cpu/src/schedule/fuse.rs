//! Rewrites that save passes over memory. Each leaves the steps that it made needless to `prune`.

use super::{Action, Id, Kernel, Schedule, Step};
use crate::kernels::elementwise::Map;

/// For each tensor, the step that makes it and the steps that read it.
struct Links {
    makers: Vec<Option<usize>>,
    readers: Vec<Vec<usize>>,
}

impl Links {
    /// The step that makes `id`, if the value has no other use than one.
    fn private_maker(&self, id: Id) -> Option<usize> {
        self.makers[id].filter(|_| self.readers[id].len() == 1)
    }
}

impl Step {
    fn takes_addend(&self) -> bool {
        match self.action {
            Action::Compute(Kernel::Product(_)) => self.operands.len() == 2,
            Action::Compute(Kernel::NormInputGrad { .. }) => self.operands.len() == 3,
            _ => false,
        }
    }

    fn is_product(&self) -> bool {
        matches!(self.action, Action::Compute(Kernel::Product(_)))
    }

    fn scale_product(&mut self, factor: f32) {
        if let Action::Compute(Kernel::Product(product)) = &mut self.action {
            product.factor *= factor;
        }
    }
}

impl Schedule {
    pub(super) fn fused(mut self) -> Self {
        for rewrite in [Self::fold_scale, Self::fold_addition, Self::fold_accumulation] {
            self.prune();
            let links = self.links();
            (0..self.steps.len()).for_each(|index| rewrite(&mut self, &links, index));
        }
        self.prune();
        self
    }

    /// Drops what nothing reads, such as the gradient of the first trained layer's input.
    fn prune(&mut self) {
        let mut read = vec![false; self.tensors.len()];
        self.steps.reverse();
        self.steps.retain_mut(|step| {
            if step.action == Action::Classify {
                step.results.retain(|&id| read[id]);
            }
            let is_needed = !matches!(step.action, Action::Compute(_))
                || step.results.iter().any(|&id| read[id]);
            step.operands.iter().for_each(|&id| read[id] |= is_needed);
            is_needed
        });
        self.steps.reverse();
    }

    fn links(&self) -> Links {
        let count = self.tensors.len();
        let mut links = Links { makers: vec![None; count], readers: vec![Vec::new(); count] };
        for (index, step) in self.steps.iter().enumerate() {
            step.operands.iter().for_each(|&id| links.readers[id].push(index));
            step.results.iter().for_each(|&id| links.makers[id] = Some(index));
        }
        links
    }

    /// Puts a copy of step `maker` in the place of step `index`, with the results of the latter.
    fn replace(&mut self, index: usize, maker: usize) -> &mut Step {
        let Step { action, operands, .. } = self.steps[maker].clone();
        let step = &mut self.steps[index];
        (step.action, step.operands) = (action, operands);
        step
    }

    /// Moves a scale into the product before it, or else into all the products after it.
    fn fold_scale(&mut self, links: &Links, index: usize) {
        let Action::Compute(Kernel::Map(Map::Scale(factor))) = self.steps[index].action else {
            return;
        };
        let (x, scaled) = (self.steps[index].operands[0], self.steps[index].results[0]);
        if let Some(maker) = links.private_maker(x).filter(|&maker| self.steps[maker].is_product())
        {
            self.replace(index, maker).scale_product(factor);
        } else if links.readers[scaled].iter().all(|&reader| self.steps[reader].is_product()) {
            for &reader in &links.readers[scaled] {
                let step = &mut self.steps[reader];
                // A product that reads the value twice is listed twice.
                if let Some(operand) = step.operands.iter_mut().find(|id| **id == scaled) {
                    *operand = x;
                    step.scale_product(factor);
                }
            }
        }
    }

    /// Lets the later maker of a sum's terms add the other term as it writes its own.
    fn fold_addition(&mut self, links: &Links, index: usize) {
        let step = &self.steps[index];
        let (Action::Compute(Kernel::Map(Map::Add)), &[a, b]) = (&step.action, &step.operands[..])
        else {
            return;
        };
        let candidate = |(term, other)| {
            let maker = links.private_maker(term).filter(|&maker| self.steps[maker].takes_addend());
            maker.map(|maker| (maker, other))
        };
        if let Some((maker, other)) = [(a, b), (b, a)].into_iter().filter_map(candidate).max() {
            self.replace(index, maker).operands.push(other);
        }
    }

    /// Has a product write straight to the gradient that it is for.
    fn fold_accumulation(&mut self, links: &Links, index: usize) {
        let Action::Accumulate(param) = self.steps[index].action else { return };
        let Some(maker) = links.private_maker(self.steps[index].operands[0]) else { return };
        let step = &mut self.steps[maker];
        if let (Action::Compute(Kernel::Product(product)), 2) = (&step.action, step.operands.len())
        {
            step.action = Action::AccumulateProduct(param, *product);
            step.results.clear();
            // With no result and no effect, the old step is pruned.
            self.steps[index].action = Action::Compute(Kernel::Map(Map::Add));
        }
    }
}
