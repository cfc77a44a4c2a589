//! The client's prepared statements.
//!
//! Behind a pooler no backend is sure to have one, and another client's may have its name. So there
//! the server never hears a name: each statement is parsed again, unnamed, in front of its Bind.

use super::own_settings::hash;
use super::text::Text;
use crate::drivers::pg::rules::{FIRST_USER_OID, Schema};
use bytes::Buf;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Statements {
    /// The types of the user's that code under `lock()` or `run` has given for parameters.
    pub(crate) user_types: BTreeSet<u32>,
    /// One has changed its shape, or such code has prepared it under settings of the owner's own.
    pub(crate) are_outdated: bool,
    by_name: HashMap<Box<[u8]>, Prepared>,
    /// The one that the server is describing.
    described: Option<Box<[u8]>>,
    /// The hash of the parameters in the description that is coming.
    parameters: u64,
}

/// Hashes of a statement's description.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Shape {
    /// The types of its parameters, and those of the user's among its columns.
    pub(super) looked_up: u64,
    columns: u64,
}

pub(super) struct Prepared {
    /// The body of its Parse, after the name.
    pub(super) definition: Box<[u8]>,
    /// As the client was told it.
    pub(super) shape: Option<Shape>,
    text: Text,
    /// The number of the request that parsed it.
    request: u64,
}

impl Statements {
    pub(super) fn insert(&mut self, name: &[u8], definition: &[u8], text: Text, request: u64) {
        let prepared = Prepared { definition: definition.into(), shape: None, text, request };
        self.by_name.insert(name.into(), prepared);
    }

    /// Takes a definition: a text, a count, and that many types.
    pub(super) fn note_user_types(&mut self, definition: &[u8]) {
        let (types, _) = split_name(definition).1.get(2..).unwrap_or_default().as_chunks();
        let types = types.iter().copied().map(u32::from_be_bytes);
        self.user_types.extend(types.filter(|&oid| oid >= FIRST_USER_OID));
    }

    pub(super) fn get(&self, name: &[u8]) -> Option<&Prepared> {
        self.by_name.get(name)
    }

    /// A statement's text, as the latest catalog shows it.
    pub(super) fn text(&mut self, name: &[u8], schema: &Schema) -> Option<Text> {
        let prepared = self.by_name.get_mut(name)?;
        if !Arc::ptr_eq(&prepared.text.catalog, &schema.catalog()) {
            prepared.text = Text::read(split_name(&prepared.definition).0, schema);
        }
        Some(prepared.text.clone())
    }

    /// Forgets them all.
    pub(super) fn take_names(&mut self) -> Vec<String> {
        self.by_name.drain().map(|(name, _)| String::from_utf8_lossy(&name).into()).collect()
    }

    pub(super) fn close(&mut self, name: &[u8]) {
        self.by_name.remove(name);
    }

    /// The client closes no statement whose request has failed.
    pub(super) fn note_failure(&mut self, request: u64) {
        self.by_name.retain(|_, prepared| prepared.request != request);
        self.described = None;
    }

    pub(super) fn expect_description(&mut self, name: &[u8]) {
        self.described = Some(name.into());
    }

    pub(super) fn note_parameters(&mut self, body: &[u8]) {
        self.parameters = hash(body);
    }

    /// Takes a RowDescription, or NoData, and returns the shape that it completes.
    pub(super) fn note_columns(&mut self, body: &[u8]) -> Shape {
        // After its name a column has its origin, which may differ, and then its type and format.
        const ORIGIN: usize = 6;
        const REST: usize = 18;
        let mut shape = Shape { looked_up: self.parameters, columns: 0 };
        let mut columns = body.get(2..).unwrap_or_default();
        while let (name, rest) = split_name(columns)
            && let Some((column, rest)) = rest.split_at_checked(REST)
        {
            let oid = (&column[ORIGIN..]).get_u32();
            shape.columns = hash((shape.columns, name, oid));
            if oid >= FIRST_USER_OID {
                shape.looked_up = hash((shape.looked_up, oid));
            }
            columns = rest;
        }
        if let Some(prepared) = self.described.take().and_then(|name| self.by_name.get_mut(&name)) {
            prepared.shape = Some(shape);
        }
        shape
    }
}

/// A string that ends in a zero byte, and what follows that.
pub(super) fn split_name(body: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = body.splitn(2, |&byte| byte == 0);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}
