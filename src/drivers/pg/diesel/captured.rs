//! A query as SQL and bytes.
//!
//! Diesel lends a query only until `load` returns, which is before there is a connection. So the
//! OIDs of user-defined types are not known yet: they get stand-ins, to be replaced when it runs.

use diesel::QueryResult;
use diesel::pg::{Pg, PgMetadataLookup, PgQueryBuilder, PgTypeMetadata};
use diesel::query_builder::bind_collector::RawBytesBindCollector;
use diesel::query_builder::{AstPass, Query, QueryBuilder, QueryFragment, QueryId};
use diesel::sql_types::Untyped;
use std::hash::BuildHasher;
use std::sync::Arc;

type Binds = RawBytesBindCollector<Pg>;
/// A name, and a schema if it has one.
pub(super) type TypeName = (String, Option<String>);

pub(super) struct Captured {
    pub(super) sql: String,
    pub(super) may_cache: bool,
    binds: Binds,
    /// The user-defined types, in the order of their stand-ins.
    pub(super) types: Vec<TypeName>,
    holes: Vec<Hole>,
}

/// An OID that the server will have to give.
#[derive(Clone, Copy)]
struct Hole {
    bind: usize,
    place: Place,
    stand_in: u32,
}

#[derive(Clone, Copy)]
enum Place {
    Type,
    ArrayType,
    /// Arrays and records name the types of their parts, at this offset in the value.
    Value(usize),
}

/// Numbers types as they come: 0 and 1 for the first and its array, and so on, each XOR `mask`.
struct StandIns {
    types: Vec<TypeName>,
    mask: u32,
}

impl PgMetadataLookup for StandIns {
    fn lookup_type(&mut self, name: &str, schema: Option<&str>) -> PgTypeMetadata {
        let is_same = |known: &TypeName| known.0 == name && known.1.as_deref() == schema;
        let index = self.types.iter().position(is_same).unwrap_or_else(|| {
            self.types.push((name.to_owned(), schema.map(str::to_owned)));
            self.types.len() - 1
        });
        let stand_in = 2 * index as u32;
        PgTypeMetadata::new(stand_in ^ self.mask, (stand_in + 1) ^ self.mask)
    }
}

impl Captured {
    pub(super) fn text(sql: &str, may_cache: bool) -> Self {
        let (types, holes) = Default::default();
        Self { sql: sql.to_owned(), may_cache, binds: Binds::new(), types, holes }
    }

    pub(super) fn of(query: &dyn QueryFragment<Pg>) -> QueryResult<Self> {
        let mut builder = PgQueryBuilder::new();
        query.to_sql(&mut builder, &Pg)?;
        let mut stand_ins = StandIns { types: Vec::new(), mask: 0 };
        let mut binds = Binds::new();
        query.collect_binds(&mut binds, &mut stand_ins, &Pg)?;
        let mut holes = Vec::new();
        if !stand_ins.types.is_empty() {
            // With every bit of the stand-ins flipped, they show as the only difference.
            let mut flipped = Binds::new();
            stand_ins.mask = u32::MAX;
            query.collect_binds(&mut flipped, &mut stand_ins, &Pg)?;
            holes = find_holes(&binds, &flipped, 2 * stand_ins.types.len());
        }
        let may_cache = query.is_safe_to_cache_prepared(&Pg)?;
        Ok(Self { sql: builder.finish(), may_cache, binds, types: stand_ins.types, holes })
    }
}

fn find_holes(binds: &Binds, flipped: &Binds, stand_ins: usize) -> Vec<Hole> {
    let mut holes = Vec::new();
    let mut compare = |bind, place, one: Option<u32>, other: Option<u32>| {
        let stand_in = one.filter(|&one| Some(!one) == other && (one as usize) < stand_ins);
        holes.extend(stand_in.map(|stand_in| Hole { bind, place, stand_in }));
        stand_in.is_some()
    };
    for (bind, (one, other)) in binds.metadata.iter().zip(&flipped.metadata).enumerate() {
        compare(bind, Place::Type, one.oid().ok(), other.oid().ok());
        compare(bind, Place::ArrayType, one.array_oid().ok(), other.array_oid().ok());
    }
    for (bind, values) in binds.binds.iter().zip(&flipped.binds).enumerate() {
        let (Some(one), Some(other)) = values else { continue };
        let mut at = 0;
        while at < one.len() {
            let is_hole = compare(bind, Place::Value(at), oid_at(one, at), oid_at(other, at));
            at += if is_hole { size_of::<u32>() } else { 1 };
        }
    }
    holes
}

fn oid_at(value: &[u8], at: usize) -> Option<u32> {
    value.get(at..)?.first_chunk().copied().map(u32::from_be_bytes)
}

fn oids(metadata: &PgTypeMetadata) -> QueryResult<[u32; 2]> {
    let unknown = diesel::result::Error::SerializationError;
    Ok([
        metadata.oid().map_err(|error| unknown(error.into()))?,
        metadata.array_oid().map_err(|error| unknown(error.into()))?,
    ])
}

/// A query that is ready to run.
pub(super) struct Resolved {
    pub(super) query: Arc<Captured>,
    /// For each of its types, the type's own OID and then its array's.
    pub(super) oids: Vec<u32>,
    /// The text to send and cache it as, if not its own.
    pub(super) key: Option<String>,
}

impl Resolved {
    /// For a query of the driver's own, which binds no user-defined type.
    pub(super) fn plain(query: Captured) -> Self {
        Self { query: Arc::new(query), oids: Vec::new(), key: None }
    }

    /// Stands for what Diesel caches it under, if it does: its text, and the types of its parameters.
    pub(super) fn digest(&self, hasher: &impl BuildHasher) -> Option<u64> {
        let Captured { sql, may_cache, binds, .. } = &*self.query;
        let sql = self.key.as_ref().unwrap_or(sql);
        may_cache.then(|| hasher.hash_one((sql, &binds.metadata, &self.oids)))
    }

    /// How much its parameters add to a request, with their lengths and formats.
    pub(super) fn size(&self) -> usize {
        self.query.binds.binds.iter().map(|value| 6 + value.as_ref().map_or(0, Vec::len)).sum()
    }
}

impl QueryFragment<Pg> for Resolved {
    fn walk_ast<'b>(&'b self, mut pass: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        if !self.query.may_cache {
            pass.unsafe_to_cache_prepared();
        }
        pass.push_sql(self.key.as_ref().unwrap_or(&self.query.sql));
        Ok(())
    }

    fn collect_binds<'b>(
        &'b self,
        out: &mut Binds,
        _: &mut (dyn PgMetadataLookup + 'static),
        _: &'b Pg,
    ) -> QueryResult<()> {
        let (Captured { binds, holes, .. }, real) = (&*self.query, &self.oids);
        let (mut metadata, mut values) = (binds.metadata.clone(), binds.binds.clone());
        for &Hole { bind, place, stand_in } in holes {
            let (oid, [own, array]) = (real[stand_in as usize], oids(&metadata[bind])?);
            match (place, &mut values[bind]) {
                (Place::Type, _) => metadata[bind] = PgTypeMetadata::new(oid, array),
                (Place::ArrayType, _) => metadata[bind] = PgTypeMetadata::new(own, oid),
                (Place::Value(at), Some(value)) => {
                    value[at..][..size_of::<u32>()].copy_from_slice(&oid.to_be_bytes());
                }
                (Place::Value(_), None) => {}
            }
        }
        out.metadata.extend(metadata);
        out.binds.extend(values);
        Ok(())
    }
}

/// Without an id, Diesel caches a statement by its text and the types of its parameters.
impl QueryId for Resolved {
    type QueryId = ();

    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for Resolved {
    type SqlType = Untyped;
}
