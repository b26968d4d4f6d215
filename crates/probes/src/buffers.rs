//! Moves host tensors through a loaded program, by the names and strides that its driver reports.

use std::sync::Arc;

use anetrain_ane_sys::{CompiledProgram, Driver, Port, Request, Result, Surface, failed};
use anetrain_mil::{Module, input_name, output_name};
use anetrain_mil_eval::{read_port, write_port};

use crate::tensor::ProbeValues;

pub fn load(driver: &dyn Driver, module: &Module) -> Result<Box<dyn CompiledProgram>> {
    driver.load(&module.program.to_string(), module.blob.as_deref())
}

/// A surface with the layout of one port.
#[derive(Clone)]
pub struct Buffer {
    port: Port,
    pub surface: Arc<dyn Surface>,
}

impl Buffer {
    fn expect_shape(&self, tensor: &ProbeValues) -> Result<()> {
        let Port { name, shape, .. } = &self.port;
        if *shape == tensor.shape {
            return Ok(());
        }
        Err(failed(format!("port {name} has shape {shape:?}, not {:?}", tensor.shape)))
    }

    pub fn write(&self, tensor: &ProbeValues) -> Result<()> {
        self.expect_shape(tensor)?;
        write_port(&self.port, &*self.surface, &tensor.data)
    }

    /// The elements, which must have the shape of `like`.
    pub fn read(&self, like: &ProbeValues) -> Result<Vec<f32>> {
        self.expect_shape(like)?;
        let mut data = vec![0.0; like.data.len()];
        read_port(&self.port, &*self.surface, &mut data)?;
        Ok(data)
    }

    pub fn clear(&self) -> Result<()> {
        self.surface.write(&mut |bytes| bytes.fill(0))
    }
}

/// A surface for each port of a model.
pub struct PortBuffers {
    pub inputs: Vec<Buffer>,
    pub outputs: Vec<Buffer>,
}

impl PortBuffers {
    /// Makes the surfaces, and fills those of the inputs.
    pub fn new(
        driver: &dyn Driver,
        model: &dyn CompiledProgram,
        inputs: &[ProbeValues],
    ) -> Result<Self> {
        let buffer =
            |port: &Port| Ok(Buffer { port: port.clone(), surface: driver.surface(port.bytes())? });
        let buffers = |ports: &[Port], name: fn(usize) -> String| -> Result<Vec<Buffer>> {
            let names: Vec<_> = ports.iter().map(|port| port.name.clone()).collect();
            if names.iter().cloned().ne((0..ports.len()).map(name)) {
                return Err(failed(format!("the ports are not in name order: {names:?}")));
            }
            ports.iter().map(buffer).collect()
        };
        let buffers = Self {
            inputs: buffers(model.inputs(), input_name)?,
            outputs: buffers(model.outputs(), output_name)?,
        };
        buffers.write(inputs)?;
        Ok(buffers)
    }

    pub fn write(&self, inputs: &[ProbeValues]) -> Result<()> {
        same_count(&self.inputs, inputs)?;
        self.inputs.iter().zip(inputs).try_for_each(|(buffer, tensor)| buffer.write(tensor))
    }

    pub fn bind(&self, model: &dyn CompiledProgram) -> Result<Box<dyn Request>> {
        let surfaces = |buffers: &[Buffer]| -> Vec<_> {
            buffers.iter().map(|buffer| buffer.surface.clone()).collect()
        };
        model.bind(&surfaces(&self.inputs), &surfaces(&self.outputs))
    }

    /// Every output, which must have the shapes of `like`.
    pub fn read(&self, like: &[ProbeValues]) -> Result<Vec<Vec<f32>>> {
        same_count(&self.outputs, like)?;
        self.outputs.iter().zip(like).map(|(buffer, tensor)| buffer.read(tensor)).collect()
    }
}

fn same_count(buffers: &[Buffer], tensors: &[ProbeValues]) -> Result<()> {
    let (found, declared) = (buffers.len(), tensors.len());
    if found == declared {
        return Ok(());
    }
    Err(failed(format!("the program has {found} ports where {declared} were declared")))
}
