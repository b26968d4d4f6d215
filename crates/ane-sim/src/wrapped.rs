//! A model that hands binding and evaluating to hooks, so that a driver can watch or spoil them.

use std::sync::Arc;

use anetrain_ane_sys::{CompiledProgram, Port, Request, Result, Surface, Surfaces};

/// Lives as long as its model or any of that model's requests.
pub(crate) trait Hooks: Send + Sync + 'static {
    /// May refuse or change a request's surfaces.
    fn bind(&self, inputs: &mut Surfaces, outputs: &mut Surfaces) -> Result<()>;

    /// Stands in for a request's evaluation, which `run` makes.
    fn evaluate(&self, run: &mut dyn FnMut() -> Result<()>, outputs: &Surfaces) -> Result<()>;

    /// Hears that the model is purged from the cache.
    fn purge(&self) {}
}

pub(crate) fn wrap(model: Box<dyn CompiledProgram>, hooks: impl Hooks) -> Box<dyn CompiledProgram> {
    Box::new(WrappedModel { model, hooks: Arc::new(hooks) })
}

struct WrappedModel {
    model: Box<dyn CompiledProgram>,
    hooks: Arc<dyn Hooks>,
}

impl CompiledProgram for WrappedModel {
    fn inputs(&self) -> &[Port] {
        self.model.inputs()
    }

    fn outputs(&self) -> &[Port] {
        self.model.outputs()
    }

    fn bind(&self, inputs: &Surfaces, outputs: &Surfaces) -> Result<Box<dyn Request>> {
        let (mut inputs, mut outputs) = (inputs.to_vec(), outputs.to_vec());
        self.hooks.bind(&mut inputs, &mut outputs)?;
        let request = self.model.bind(&inputs, &outputs)?;
        Ok(Box::new(WrappedRequest { request, outputs, hooks: self.hooks.clone() }))
    }

    fn purge(&self) {
        self.hooks.purge();
        self.model.purge();
    }
}

struct WrappedRequest {
    request: Box<dyn Request>,
    outputs: Vec<Arc<dyn Surface>>,
    hooks: Arc<dyn Hooks>,
}

impl Request for WrappedRequest {
    fn evaluate(&mut self) -> Result<()> {
        self.hooks.evaluate(&mut || self.request.evaluate(), &self.outputs)
    }

    fn evaluate_watching(&mut self) -> Result<Option<String>> {
        let mut overflow = None;
        let mut run = || self.request.evaluate_watching().map(|found| overflow = found);
        self.hooks.evaluate(&mut run, &self.outputs)?;
        Ok(overflow)
    }
}
