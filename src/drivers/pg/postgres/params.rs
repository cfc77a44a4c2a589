//! Parameters in their wire form, so that a running statement borrows nothing from its caller.

use crate::BoxError;
use crate::drivers::pg::error::{Cause, PostgresError};
use bytes::{Bytes, BytesMut};
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};

pub(super) type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

#[derive(Debug)]
pub(super) struct Encoded {
    /// `None` is NULL.
    bytes: Option<Bytes>,
    format: Format,
}

pub(super) fn encode(params: Params<'_>, types: &[Type]) -> Result<Vec<Encoded>, PostgresError> {
    if params.len() != types.len() {
        return Err(Cause::ParameterCount { expected: types.len(), given: params.len() }.into());
    }
    let mut buffer = BytesMut::with_capacity(16 * params.len());
    let encoded = params.iter().zip(types).zip(1..).map(|((param, ty), number)| {
        let is_null = param
            .to_sql_checked(ty, &mut buffer)
            .map_err(|source| Cause::Parameter { number, source })?;
        let bytes = buffer.split().freeze();
        Ok(Encoded {
            bytes: matches!(is_null, IsNull::No).then_some(bytes),
            format: param.encode_format(ty),
        })
    });
    encoded.collect()
}

impl Encoded {
    /// How much it adds to a request, with its length and its format.
    pub(super) fn size(&self) -> usize {
        6 + self.bytes.as_ref().map_or(0, Bytes::len)
    }
}

impl ToSql for Encoded {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        let Some(bytes) = &self.bytes else { return Ok(IsNull::Yes) };
        out.extend_from_slice(bytes);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        self.format
    }

    to_sql_checked!();
}
