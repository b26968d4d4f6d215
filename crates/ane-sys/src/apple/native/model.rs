//! Binds surfaces to a loaded program, and runs it.

use std::any::Any;
use std::sync::{Arc, PoisonError};

use objc2::msg_send;
use objc2::rc::autoreleasepool;

use super::failure::{MOMENT, Stage, TRANSIENT, attempt, retry_once};
use super::foundation::{NIL, Object, array, dictionary, number};
use super::framework::Classes;
use super::loader::{Program, Shared, purge};
use super::surface::IoSurface;
use super::{QOS, failed, ports};
use crate::{CompiledProgram, DriverError, Port, Request, Result, Surface, Surfaces};

pub struct LoadedModel {
    classes: Classes,
    program: Arc<Program>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

impl LoadedModel {
    pub fn new(classes: Classes, program: Program) -> Result<Self> {
        // SAFETY: `Classes` has checked the method's types.
        let attributes: Option<Object> =
            unsafe { msg_send![program.model.object(), modelAttributes] };
        let (inputs, outputs) = ports::read(attributes.as_deref())?;
        Ok(Self { classes, program: Arc::new(program), inputs, outputs })
    }

    /// The array of wrapped surfaces and the array of their indices.
    fn wrap(&self, surfaces: &[Arc<IoSurface>]) -> Result<(Object, Object)> {
        let wrap = |surface: &Arc<IoSurface>| -> Option<Object> {
            // SAFETY: `Classes` has checked the method's types, and the surface is alive.
            unsafe { msg_send![self.classes.surface, objectWithIOSurface: surface.handle()] }
        };
        let wrapped: Option<Vec<Object>> = surfaces.iter().map(wrap).collect();
        let wrapped = wrapped.ok_or_else(|| failed("the framework did not accept a surface"))?;
        Ok((array(wrapped), array((0..surfaces.len()).map(number))))
    }

    fn request(&self, inputs: &[Arc<IoSurface>], outputs: &[Arc<IoSurface>]) -> Result<Object> {
        let ((inputs, input_indices), (outputs, output_indices)) =
            (self.wrap(inputs)?, self.wrap(outputs)?);
        // SAFETY: `Classes` has checked the method's types; the procedure index is an object.
        let request: Option<Object> = unsafe {
            msg_send![
                self.classes.request,
                requestWithInputs: &*inputs,
                inputIndices: &*input_indices,
                outputs: &*outputs,
                outputIndices: &*output_indices,
                weightsBuffer: NIL,
                perfStats: NIL,
                procedureIndex: &*number(0)
            ]
        };
        request.ok_or_else(|| failed("the framework made no request"))
    }
}

/// Checks here what the engine would report only as status 0x1d, or not at all.
fn fitted(ports: &[Port], given: &Surfaces) -> Result<Vec<Arc<IoSurface>>> {
    if ports.len() != given.len() {
        return Err(failed(format!("{} ports were given {} surfaces", ports.len(), given.len())));
    }
    let fit = |(port, surface): (&Port, &Arc<dyn Surface>)| {
        let (name, needed, size) = (&port.name, port.bytes(), surface.size());
        if size < needed {
            return Err(failed(format!("{name} needs {needed} bytes, and its surface has {size}")));
        }
        let surface: Arc<dyn Any + Send + Sync> = surface.clone();
        surface.downcast().map_err(|_| failed(format!("the surface of {name} is another driver's")))
    };
    ports.iter().zip(given).map(fit).collect()
}

impl CompiledProgram for LoadedModel {
    fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    fn bind(&self, inputs: &Surfaces, outputs: &Surfaces) -> Result<Box<dyn Request>> {
        let (inputs, outputs) = (fitted(&self.inputs, inputs)?, fitted(&self.outputs, outputs)?);
        let used =
            |written| move |surface: &Arc<IoSurface>| Use { surface: surface.clone(), written };
        let mut uses: Vec<Use> =
            inputs.iter().map(used(false)).chain(outputs.iter().map(used(true))).collect();
        uses.sort_by_key(|it| Arc::as_ptr(&it.surface));
        let same = |a: &Use, b: &Use| Arc::ptr_eq(&a.surface, &b.surface);
        if uses.chunk_by(same).any(|run| run.len() > 1 && run.iter().any(|it| it.written)) {
            return Err(failed("the surface of an output appears twice in one request"));
        }
        uses.dedup_by(|a, b| same(a, b));
        let request = autoreleasepool(|_| self.request(&inputs, &outputs))?;
        let bound = Bound { request: Shared(request), program: self.program.clone(), uses };
        Ok(Box::new(BoundRequest(Arc::new(bound))))
    }

    fn purge(&self) {
        if self.program.watchdog.check().is_ok() {
            autoreleasepool(|_| purge(self.classes, self.program.model.object()));
        }
    }
}

struct Use {
    surface: Arc<IoSurface>,
    written: bool,
}

/// The fields drop in this order, so the request goes before what it refers to.
struct Bound {
    request: Shared,
    program: Arc<Program>,
    /// Each surface once, by address: requests that lock in one order cannot deadlock.
    uses: Vec<Use>,
}

impl Bound {
    fn submit(&self) -> Result<()> {
        let (model, request) = (self.program.model.object(), self.request.object());
        // SAFETY: `Classes` has checked the method's types. Each surface is alive and large enough.
        // `evaluate` guards it against the host, and if it gives up, the surface refuses writers.
        attempt(Stage::Evaluate, |error| unsafe {
            msg_send![model, evaluateWithQoS: QOS, options: &*dictionary([]), request: request, error: error]
        })
    }
}

/// A call that is abandoned shares it, and so keeps its surfaces alive.
struct BoundRequest(Arc<Bound>);

impl Request for BoundRequest {
    fn evaluate(&mut self) -> Result<()> {
        let (mut reads, mut writes) = (Vec::new(), Vec::new());
        for Use { surface, written } in &self.0.uses {
            if *written {
                writes.push(surface.access.write().unwrap_or_else(PoisonError::into_inner));
            } else {
                reads.push(surface.access.read().unwrap_or_else(PoisonError::into_inner));
            }
        }
        let submit = || {
            let bound = self.0.clone();
            self.0.program.watchdog.run(move || bound.submit())
        };
        retry_once(
            |error: &DriverError| error.message.contains(TRANSIENT).then_some(MOMENT),
            submit,
        )
    }
}
