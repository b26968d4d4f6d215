//! Having a model answer the rows of some data.

use std::path::Path;

use anetrain_train::answers::{self, Answering, Matches};

use crate::{AnswerOptions, Device, Error, EvalOptions, Model, Result};

impl Model {
    /// Answers each row of `data`, with one load of the model. `observer` hears that every row has
    /// been checked, and then each answer.
    pub fn answer(
        &self,
        device: &Device,
        data: impl AsRef<Path>,
        options: &AnswerOptions,
        mut observer: impl FnMut(Answering),
    ) -> Result<()> {
        answers::answer(&self.subject, &*device.inner, data.as_ref(), options, &mut observer)
            .map_err(Error::new)
    }

    /// Answers each row of `data` greedily, and counts the answers that equal the row's own.
    pub fn exact_match(
        &self,
        device: &Device,
        data: impl AsRef<Path>,
        options: &EvalOptions,
    ) -> Result<Matches> {
        answers::exact_match(&self.subject, &*device.inner, data.as_ref(), options, &mut |_, _| ())
            .map_err(Error::new)
    }
}
