//! The command's input: flags, values, lines on stdin and answers to questions.

pub mod consent;
pub mod existing;
pub mod filters;
pub mod lines;
pub mod maybe;
pub mod options;
pub mod parse;
pub mod transaction;
