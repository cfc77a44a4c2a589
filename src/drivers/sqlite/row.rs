//! A row that has left its statement.

use crate::{Error, ErrorKind};
use rusqlite::types::{FromSql, Value};
use std::fmt;
use std::sync::Arc;

/// One row of a result.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub(super) columns: Arc<[String]>,
    pub(super) values: Vec<Value>,
}

impl Row {
    /// The value in a column, given by its position from 0 or by its name.
    ///
    /// # Errors
    ///
    /// If there is no such column, or its value is not a `T`.
    pub fn get<T: FromSql>(&self, column: impl Column) -> Result<T, Error> {
        let complain = |why: &dyn fmt::Display| {
            Error::new(ErrorKind::Statement, format!("cannot read column {column:?}: {why}"))
        };
        let value = column.position(&self.columns).and_then(|index| self.values.get(index));
        let value =
            value.ok_or_else(|| complain(&format_args!("the columns are {:?}", self.columns)))?;
        T::column_result(value.into()).map_err(|cause| {
            complain(&format_args!(
                "{cause}: it holds {}, read as {}",
                value.data_type(),
                std::any::type_name::<T>()
            ))
        })
    }

    /// The names of the columns.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }
}

/// A column's position or name, for [`Row::get`].
pub trait Column: sealed::Position + fmt::Debug {}

impl Column for usize {}
impl Column for &str {}

mod sealed {
    pub trait Position {
        fn position(&self, columns: &[String]) -> Option<usize>;
    }

    impl Position for usize {
        fn position(&self, _: &[String]) -> Option<usize> {
            Some(*self)
        }
    }

    impl Position for &str {
        fn position(&self, columns: &[String]) -> Option<usize> {
            columns.iter().position(|name| name.eq_ignore_ascii_case(self))
        }
    }
}
