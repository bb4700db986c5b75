//! A file for each command, or for a family of commands that share their flags.

pub mod adopt;
pub mod amend;
pub mod bench;
pub mod bulk;
pub mod config;
pub mod cron;
pub mod digests;
pub mod doctor;
pub mod export;
pub mod get;
pub mod import;
pub mod ls;
pub mod outcomes;
pub mod poll;
pub mod publish;
pub mod publishing;
pub mod remove;
pub mod stats;
pub mod subscribe;
pub mod topic;
pub mod transact;
pub mod work;
pub mod workers;
