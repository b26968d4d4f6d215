//! The dashboard and the report, on made-up events.

mod dashboard;
mod report;
mod runs;
