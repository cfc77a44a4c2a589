//! An async connection pool in which a task-local scope owns the connection.
