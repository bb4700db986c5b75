//! What is stored where: every path under the root, the format of records, and the records that belong to no message.

pub(crate) mod codec;
mod control;
pub(crate) mod layout;
mod name;
mod owner_record;
mod rate;
mod settings;
mod token;
mod top_dirs;

pub(crate) use self::control::{Cancel, Notices, QueueControl};
pub(crate) use self::name::{Name, Priority};
pub(crate) use self::owner_record::{ConsumerRecord, OwnerRecord, read_records};
pub use self::rate::Rate;
pub use self::settings::Settings;
pub(crate) use self::settings::SettingsRecord;
pub(crate) use self::token::{Digest, OwnerId, QueueId, Serial, Serials, Token, Uid};
pub(crate) use self::top_dirs::create_top_dirs;
