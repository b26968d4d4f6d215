//! Apple's driver.

use std::sync::Arc;

use crate::{Driver, DriverError, ErrorKind};

/// Opens this machine's Neural Engine, or says why there is none.
pub fn open() -> Result<Arc<dyn Driver>, DriverError> {
    Err(DriverError::new(ErrorKind::Unavailable, "this is not a Mac with Apple silicon"))
}
