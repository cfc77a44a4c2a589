//! Finds the `ActorFuture` that an actix handler returns. It is no `Future`, so no async block can
//! hold it.

use syn::{Expr, ItemFn, Stmt};

/// The chain of combinators inside the function's last expression, such as
/// `Box::pin(async { .. }.into_actor(self).map(..))`.
pub(crate) fn returned_by(function: &mut ItemFn) -> Option<&mut Expr> {
    match function.block.stmts.last_mut()? {
        Stmt::Expr(tail, None) if function.sig.asyncness.is_none() => chain_inside(tail),
        _ => None,
    }
}

fn chain_inside(wrapper: &mut Expr) -> Option<&mut Expr> {
    let inner = match wrapper {
        Expr::Group(group) => return chain_inside(&mut group.expr),
        Expr::MethodCall(call) if call.method == "boxed_local" => &mut *call.receiver,
        Expr::Call(call) if makes_response(&call.func) => call.args.first_mut()?,
        _ => return None,
    };
    // The innermost box, since the ones around it give the response its type.
    if chain_inside(inner).is_some() {
        chain_inside(inner)
    } else {
        is_chain(inner).then_some(inner)
    }
}

fn makes_response(callee: &Expr) -> bool {
    let wrappers = [["Box", "pin"], ["AtomicResponse", "new"], ["ActorResponse", "r#async"]];
    wrappers.iter().any(|wrapper| ends_with(callee, wrapper))
}

fn is_chain(expr: &Expr) -> bool {
    match expr {
        Expr::Group(group) => is_chain(&group.expr),
        Expr::MethodCall(call) => call.method == "into_actor" || is_chain(&call.receiver),
        Expr::Call(call) => ends_with(&call.func, &["wrap_future"]),
        _ => false,
    }
}

fn ends_with(callee: &Expr, names: &[&str]) -> bool {
    let Expr::Path(callee) = callee else {
        return false;
    };
    let mut segments = callee.path.segments.iter().rev();
    names.iter().rev().all(|name| segments.next().is_some_and(|segment| segment.ident == name))
}
