//! Parameters that can travel to a blocking thread.

use rusqlite::types::Value;

/// A statement's parameter.
///
/// rusqlite's own `ToSql` binds straight to a statement, which lives on another thread. For a type
/// that has only that, implement this trait, or bind it inside `call`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a SQLite parameter",
    note = "SQLite stores `i64`, `f64`, text and bytes: convert it to one of those, or implement `scopepool::sqlite::Param`"
)]
pub trait Param: Sync {
    /// The value to bind.
    fn to_value(&self) -> Value;
}

macro_rules! by_conversion {
    ($($ty:ty),*) => {$(
        impl Param for $ty {
            fn to_value(&self) -> Value {
                Value::from(self.to_owned())
            }
        }
    )*};
}

by_conversion!(bool, i8, i16, i32, i64, u8, u16, u32, f32, f64, str, String, [u8], Vec<u8>);

impl Param for Value {
    fn to_value(&self) -> Value {
        self.clone()
    }
}

impl<T: Param> Param for Option<T> {
    fn to_value(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::to_value)
    }
}

impl<T: Param + ?Sized> Param for &T {
    fn to_value(&self) -> Value {
        T::to_value(self)
    }
}
