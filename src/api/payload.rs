//! Encoding values as payloads and results, and decoding payloads.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::{Error, ErrorKind, Result};
use crate::message::Draft;

/// A payload or result as plain bytes, exactly as they were given. Cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Raw(pub(super) Bytes);

impl std::ops::Deref for Raw {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Vec<u8>> for Raw {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

impl AsRef<[u8]> for Raw {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A value that can be published to a `Queue<T>`: a `&T` that serde can serialize or, for a raw queue, any bytes.
pub trait IntoPayload<T>: sealed::Encode<T> {}

impl<T, P: sealed::Encode<T>> IntoPayload<T> for P {}

/// A type that a queue can deliver: any type that serde can deserialize, or [`Raw`].
pub trait FromPayload: sealed::Decode {}

impl<T: sealed::Decode> FromPayload for T {}

/// A value that can be a message's result: anything that serde can serialize, which is stored as JSON, or [`Raw`] bytes.
/// `()`, `None` and any other value that serializes to JSON's `null` mean no result.
pub trait IntoResult: sealed::EncodeResult {}

impl<R: sealed::EncodeResult> IntoResult for R {}

pub(crate) mod sealed {
    use super::{Bytes, Result};

    pub trait Encode<T> {
        fn encode(self) -> Result<Bytes>;
    }

    pub trait EncodeResult {
        fn encode_result(self) -> Result<Option<Bytes>>;
    }

    pub trait Decode: Sized {
        fn decode(payload: Bytes) -> Result<Self, serde_json::Error>;
    }
}

impl<T: Serialize> sealed::Encode<T> for &T {
    fn encode(self) -> Result<Bytes> {
        let json = serde_json::to_vec(self).map_err(|cause| {
            Error::new(ErrorKind::Encode, format_args!("cannot write the value as JSON: {cause}")).caused_by(cause)
        })?;
        Draft::check_size(json.len()).map(|()| json.into())
    }
}

impl<B: AsRef<[u8]>> sealed::Encode<Raw> for B {
    fn encode(self) -> Result<Bytes> {
        Draft::check_size(self.as_ref().len()).map(|()| Bytes::copy_from_slice(self.as_ref()))
    }
}

impl<R: Serialize> sealed::EncodeResult for R {
    fn encode_result(self) -> Result<Option<Bytes>> {
        sealed::Encode::<R>::encode(&self).map(|json| Some(json).filter(|json| json != "null"))
    }
}

impl sealed::EncodeResult for Raw {
    fn encode_result(self) -> Result<Option<Bytes>> {
        Draft::check_size(self.len()).map(|()| Some(self.0))
    }
}

impl<T: DeserializeOwned> sealed::Decode for T {
    fn decode(payload: Bytes) -> Result<Self, serde_json::Error> {
        serde_json::from_slice(&payload)
    }
}

impl sealed::Decode for Raw {
    fn decode(payload: Bytes) -> Result<Self, serde_json::Error> {
        Ok(Self(payload))
    }
}
