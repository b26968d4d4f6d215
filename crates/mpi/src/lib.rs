//! Open MPI, loaded at run time.
//!
//! Internal to anetrain: nothing here is a stable interface.
