//! A compiler that lays its ports out in a way that no report has shown.

use std::sync::Arc;

use anetrain_ane::{Ane, AneOptions};
use anetrain_ane_sim::Simulator;
use anetrain_ane_sys::{
    Chip, CompiledProgram, Driver, DriverError, DriverInfo, Port, Request, Surface,
};
use anetrain_conformance::{Case, Llama};
use anetrain_mil_eval::{read_port, write_port};

use crate::{accumulated, assert_right_gradients};

type Surfaces = Vec<Arc<dyn Surface>>;
type Bound = (Port, Arc<dyn Surface>);

/// The simulator, with every stride doubled.
struct Spaced(Simulator);

struct SpacedModel {
    simulator: Simulator,
    inner: Box<dyn CompiledProgram>,
    ports: [Vec<Port>; 2],
}

struct SpacedRequest {
    inner: Box<dyn Request>,
    /// For inputs and outputs: the caller's port and surface, then the simulator's.
    pairs: [Vec<[Bound; 2]>; 2],
}

impl Driver for Spaced {
    fn info(&self) -> DriverInfo {
        self.0.info()
    }

    fn load(
        &self,
        text: &str,
        blob: Option<&[u8]>,
    ) -> Result<Box<dyn CompiledProgram>, DriverError> {
        let inner = self.0.load(text, blob)?;
        let space =
            |port: &Port| Port { strides: port.strides.map(|stride| 2 * stride), ..port.clone() };
        let ports =
            [inner.inputs(), inner.outputs()].map(|ports| ports.iter().map(space).collect());
        Ok(Box::new(SpacedModel { simulator: self.0.clone(), inner, ports }))
    }

    fn surface(&self, bytes: usize) -> Result<Arc<dyn Surface>, DriverError> {
        self.0.surface(bytes)
    }
}

impl CompiledProgram for SpacedModel {
    fn inputs(&self) -> &[Port] {
        &self.ports[0]
    }

    fn outputs(&self) -> &[Port] {
        &self.ports[1]
    }

    fn bind(
        &self,
        inputs: &[Arc<dyn Surface>],
        outputs: &[Arc<dyn Surface>],
    ) -> Result<Box<dyn Request>, DriverError> {
        let dense = [self.inner.inputs(), self.inner.outputs()];
        let own: [Surfaces; 2] = dense.map(|ports| {
            ports.iter().map(|port| self.simulator.surface(port.bytes()).unwrap()).collect()
        });
        let pairs = [0, 1].map(|side| {
            let given = self.ports[side].iter().cloned().zip([inputs, outputs][side].to_vec());
            given.zip(dense[side].iter().cloned().zip(own[side].clone())).map(Into::into).collect()
        });
        Ok(Box::new(SpacedRequest { inner: self.inner.bind(&own[0], &own[1])?, pairs }))
    }
}

impl Request for SpacedRequest {
    fn evaluate(&mut self) -> Result<(), DriverError> {
        let copy = |from: &Bound, to: &Bound| {
            let mut values = vec![0.0; from.0.shape.iter().product()];
            read_port(&from.0, &*from.1, &mut values)?;
            write_port(&to.0, &*to.1, &values)
        };
        self.pairs[0].iter().try_for_each(|[given, own]| copy(given, own))?;
        self.inner.evaluate()?;
        self.pairs[1].iter().try_for_each(|[given, own]| copy(own, given))
    }
}

#[test]
fn the_strides_that_a_driver_reports_are_followed() {
    let case = Case::new("odd", Llama::ODD.program());
    let options = AneOptions { strict: true, ..AneOptions::default() };
    let device = Ane::new(Arc::new(Spaced(Simulator::new(Chip::M4))), options);
    let mut executable = accumulated(&device, &case).unwrap();
    assert_eq!(executable.take_notices(), [""; 0]);
    assert_right_gradients(&*executable, &case);
}
