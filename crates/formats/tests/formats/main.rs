//! Reading and writing model files. `checks/` compares them with the programs that they are for.

mod adapters;
mod damage;
mod exporting;
mod fixture;
mod modelfile;
mod quantized;
mod reading;
mod vocabulary;
