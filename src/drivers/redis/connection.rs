//! Sending commands on a connection and through a handle, and undoing what they leave.

use super::Redis;
use super::commands::{Marks, awaits_earlier_writes, blocks, change, effect, masked, name, words};
use super::wire::{Line, Tripwire};
use crate::driver::{Effect, Operation};
use crate::{Conn, Error};
use redis::aio::ConnectionLike;
use redis::{
    Client, Cmd, ErrorKind, Pipeline, RedisError, RedisFuture, RedisResult, Value, cmd, pipe,
};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{fmt, iter, mem, slice};

/// One Redis connection. It is a [`ConnectionLike`].
///
/// Cancelling a blocking command closes it.
pub struct RedisConnection {
    pub(super) line: Arc<Line>,
    marks: Marks,
    db: i64,
    /// The size of the largest request or reply so far.
    pub(super) largest_message: usize,
    /// A write in a pipeline was refused. That is no error, since the other replies stand.
    pub(super) is_demoted: bool,
    /// Its present owner has sent a command on it.
    pub(super) is_used: bool,
}

impl RedisConnection {
    pub(super) async fn open(client: &Client) -> RedisResult<Self> {
        let db = client.get_connection_info().redis_settings().db();
        let mut connection = Self {
            line: Arc::default(),
            marks: Marks::default(),
            db,
            largest_message: 0,
            is_demoted: false,
            is_used: false,
        };
        connection.line.dial(client).await?;
        // A server that wants a password says so only when it is asked for something.
        connection.check().await?;
        Ok(connection)
    }

    /// A server that will not say is taken for a primary.
    pub(super) async fn is_replica(&mut self) -> RedisResult<bool> {
        let role = self.send_one(&cmd("ROLE"), None).await?;
        let name = role.as_sequence().and_then(<[Value]>::first);
        Ok(matches!(name, Some(Value::BulkString(name)) if name == b"slave"))
    }

    pub(super) async fn check(&mut self) -> RedisResult<()> {
        if self.marks.in_multi {
            return Err((ErrorKind::Client, "a PING would be queued in the open MULTI").into());
        }
        let was_used = self.is_used;
        let answer = cmd("PING").exec_async(self).await;
        self.is_used = was_used;
        match answer {
            // A user who may not ping has been answered all the same.
            Err(error) if error.code() == Some("NOPERM") => Ok(()),
            result => result,
        }
    }

    /// Not by RESET, which some hosts refuse, and which logs out and changes the protocol.
    pub(super) async fn reset(&mut self, client: &Client) -> RedisResult<()> {
        let marks = mem::take(&mut self.marks);
        if marks.lasting || !self.undo(marks).await? {
            self.line.dial(client).await?;
        }
        Ok(())
    }

    /// Says whether the server agreed to all of it.
    async fn undo(&self, marks: Marks) -> RedisResult<bool> {
        let mut undoing = pipe();
        if marks.began {
            undoing.cmd("DISCARD");
        }
        // It would be answered with QUEUED if the MULTI were still open.
        if marks.began || marks.watched {
            undoing.cmd("UNWATCH");
        }
        if marks.selected {
            undoing.cmd("SELECT").arg(self.db);
        }
        if marks.named {
            undoing.cmd("CLIENT").arg("SETNAME").arg("");
        }
        if undoing.is_empty() {
            return Ok(true);
        }
        let replies = self.line.client()?.req_packed_commands(&undoing, 0, undoing.len()).await?;
        // DISCARD fails if the owner got as far as EXEC.
        Ok(replies.iter().skip(marks.began.into()).all(|reply| *reply == Value::Okay))
    }

    async fn send_one(&mut self, command: &Cmd, tripwire: Option<Tripwire>) -> RedisResult<Value> {
        self.marks.note(command);
        self.is_used = true;
        let mut client = self.line.client()?;
        let reply =
            self.guarded(Some(command), client.req_packed_command(command), tripwire).await?;
        self.carried(iter::once(command), slice::from_ref(&reply));
        refuse_if_read_only(slice::from_ref(&reply)).map(|()| reply)
    }

    async fn send_many(
        &mut self,
        pipeline: &Pipeline,
        (offset, count): (usize, usize),
        tripwire: Option<Tripwire>,
    ) -> RedisResult<Vec<Value>> {
        pipeline.cmd_iter().for_each(|command| self.marks.note(command));
        self.is_used = true;
        let mut client = self.line.client()?;
        let replies = self
            .guarded(
                pipeline.cmd_iter().next(),
                client.req_packed_commands(pipeline, offset, count),
                tripwire,
            )
            .await?;
        self.carried(pipeline.cmd_iter(), &replies);
        self.is_demoted |= refuse_if_read_only(&replies).is_err();
        Ok(replies)
    }

    async fn guarded<T>(
        &self,
        first: Option<&Cmd>,
        request: impl Future<Output = RedisResult<T>>,
        tripwire: Option<Tripwire>,
    ) -> RedisResult<T> {
        first.map(name).unwrap_or_default().clone_into(&mut self.line.latest.lock());
        self.line.is_awaited.store(true, Ordering::Relaxed);
        scopeguard::defer!(self.line.is_awaited.store(false, Ordering::Relaxed));
        let reply = match tripwire {
            Some(tripwire) => tripwire.around(&self.line, request).await,
            None => request.await,
        };
        // The bytes themselves made no sense, so no later reply can be trusted.
        if reply.as_ref().is_err_and(|error| error.kind() == ErrorKind::Parse) {
            self.line.hang_up();
        }
        reply
    }

    fn carried<'a>(&mut self, commands: impl Iterator<Item = &'a Cmd>, replies: &[Value]) {
        let sent: usize = commands.flat_map(words).map(<[u8]>::len).sum();
        self.largest_message =
            replies.iter().map(size).fold(sent.max(self.largest_message), usize::max);
    }
}

/// As an error, so that the pool sees that the server has been demoted.
fn refuse_if_read_only(replies: &[Value]) -> RedisResult<()> {
    replies.iter().try_for_each(|reply| match reply {
        Value::ServerError(error) if error.code() == "READONLY" => Err(error.clone().into()),
        _ => Ok(()),
    })
}

/// Those of an atomic pipeline are inside its `EXEC`'s reply.
fn first_error(replies: &[Value]) -> Option<RedisError> {
    replies.iter().find_map(|reply| match reply {
        Value::ServerError(error) => Some(error.clone().into()),
        Value::Array(items) => first_error(items),
        _ => None,
    })
}

fn size(reply: &Value) -> usize {
    match reply {
        Value::BulkString(bytes) => bytes.len(),
        Value::Array(items) | Value::Set(items) => items.iter().map(size).sum(),
        Value::Map(pairs) => pairs.iter().map(|(key, value)| size(key) + size(value)).sum(),
        _ => 0,
    }
}

fn tripwire<'a>(mut commands: impl Iterator<Item = &'a Cmd>) -> Option<Tripwire> {
    commands.any(blocks).then(Tripwire::default)
}

impl ConnectionLike for RedisConnection {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(self.send_one(command, tripwire(iter::once(command))))
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        Box::pin(self.send_many(pipeline, (offset, count), tripwire(pipeline.cmd_iter())))
    }

    fn get_db(&self) -> i64 {
        self.db
    }
}

/// Cancelling a blocking command closes the connection. Any other command may have taken effect.
impl ConnectionLike for Conn<Redis> {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async move {
            let mut operation = self
                .operation(effect(iter::once(command)))
                .for_library()
                .traced(|| masked(iter::once(command)));
            operation.mark_change(change(iter::once(command), false));
            begin(&mut operation, Some(command)).await?;
            // The step outlives a caller that gives up, so the caller keeps a clone.
            let kept = tripwire(iter::once(command));
            let (command, tripwire) = (command.clone(), kept.clone());
            let sent = operation
                .send(|raw| Box::pin(async move { raw.send_one(&command, tripwire).await }));
            let reply = sent.await?;
            operation.trace_failure(|| first_error(slice::from_ref(&reply)));
            Ok(reply)
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        Box::pin(async move {
            let mut operation = self
                .operation(effect(pipeline.cmd_iter()))
                .for_library()
                .traced(|| masked(pipeline.cmd_iter()))
                .named(if pipeline.is_transaction() { "MULTI" } else { "PIPELINE" });
            operation.mark_change(change(pipeline.cmd_iter(), pipeline.is_transaction()));
            let first = pipeline.cmd_iter().next();
            begin(&mut operation, first).await?;
            let kept = tripwire(pipeline.cmd_iter());
            let (pipeline, tripwire) = (pipeline.clone(), kept.clone());
            let sent = operation.send(move |raw| {
                Box::pin(async move { raw.send_many(&pipeline, (offset, count), tripwire).await })
            });
            let replies = sent.await?;
            operation.trace_failure(|| first_error(&replies));
            Ok(replies)
        })
    }

    fn get_db(&self) -> i64 {
        self.operation(Effect::Plain).driver().client.get_connection_info().redis_settings().db()
    }
}

/// `WAIT` covers the writes of its own connection, so on a new one it would vouch for none.
async fn begin(operation: &mut Operation<Redis>, first: Option<&Cmd>) -> Result<(), Error> {
    if first.is_some_and(awaits_earlier_writes) && !operation.connection().await?.is_used {
        operation.check_same_connection()?;
    }
    Ok(())
}

impl fmt::Debug for RedisConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisConnection").field("db", &self.db).finish_non_exhaustive()
    }
}
