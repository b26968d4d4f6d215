//! `anetrain._native`, which the Python package in `python/` wraps.
//!
//! Options and results cross as JSON. `options` reads keywords as the flags of the same names, and `worker`
//! does all long work on another thread, so that Python stays free.

mod model;
mod options;
mod packing;
mod session;
mod worker;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `anetrain` command, and gives its exit status.
#[pyfunction]
fn main(py: Python<'_>, line: Vec<OsString>) -> u8 {
    py.detach(|| anetrain::cli::main(line))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<model::Model>()?;
    module.add_class::<session::Session>()?;
    module.add_function(wrap_pyfunction!(main, module)?)
}

/// The exception for an [`anetrain::ErrorKind`] of this name. Its message is then about keywords, not flags.
fn exception(kind: &str, message: &str) -> PyErr {
    let message = message.replace(anetrain::Error::SAME_COMMAND, "the same call with");
    Python::attach(|py| {
        let made = py
            .import("anetrain.errors")
            .and_then(|it| it.call_method1("_of_kind", (kind, message)));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

fn raised(error: anetrain::Error) -> PyErr {
    exception(&format!("{:?}", error.kind()), &error.to_string())
}
