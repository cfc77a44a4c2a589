//! The client's prepared statements.
//!
//! Behind a pooler no backend is sure to have one, and another client's may have its name. So there
//! the server never hears a name: each statement is parsed again, unnamed, in front of its Bind.

use super::own_settings::hash;
use super::text::Text;
use crate::drivers::postgres_rules::Schema;
use std::collections::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Statements {
    by_name: HashMap<Box<[u8]>, Prepared>,
    /// The one that the server is describing, behind a pooler.
    described: Option<Box<[u8]>>,
    /// The hash of the description that is coming, so far.
    shape: u64,
}

pub(super) struct Prepared {
    /// The body of its Parse, after the name.
    pub(super) definition: Box<[u8]>,
    /// The types of its parameters and columns, as the client was told them.
    pub(super) shape: Option<u64>,
    text: Text,
    /// The number of the request that parsed it.
    request: u64,
}

impl Statements {
    pub(super) fn insert(&mut self, name: &[u8], definition: &[u8], text: Text, request: u64) {
        let prepared = Prepared { definition: definition.into(), shape: None, text, request };
        self.by_name.insert(name.into(), prepared);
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
        self.shape = hash(body);
    }

    /// Takes a RowDescription, or NoData, and returns the shape that it completes.
    pub(super) fn note_columns(&mut self, body: &[u8]) -> u64 {
        // After its name a column has its origin, which may differ, and then its type and format.
        const ORIGIN: usize = 6;
        const REST: usize = 18;
        let mut columns = body.get(2..).unwrap_or_default();
        while let (name, rest) = split_name(columns)
            && let Some((column, rest)) = rest.split_at_checked(REST)
        {
            self.shape = hash((self.shape, name, &column[ORIGIN..][..size_of::<u32>()]));
            columns = rest;
        }
        if let Some(prepared) = self.described.take().and_then(|name| self.by_name.get_mut(&name)) {
            prepared.shape = Some(self.shape);
        }
        self.shape
    }
}

/// A string that ends in a zero byte, and what follows that.
pub(super) fn split_name(body: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = body.splitn(2, |&byte| byte == 0);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}
