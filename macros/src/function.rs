//! Finds the asynchronous body in each form of function that the attributes accept.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::visit_mut::{self, VisitMut};
use syn::{
    Block, Error, Expr, ExprAsync, ItemFn, Local, Pat, Result, ReturnType, Stmt, TraitItemFn, Type,
    parse_quote,
};

/// A function that is known to have an asynchronous body.
pub(crate) struct Function {
    pub(crate) item: ItemFn,
    form: Form,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    AsyncFn,
    /// An `async fn` after `#[tokio::main]` or `#[tokio::test]` has rewritten it.
    TokioEntry,
    /// A plain `fn` that ends in an async block, boxed or not. `#[async_trait]` emits these.
    ReturnsFuture,
}

impl Function {
    pub(crate) fn parse(attribute: &str, tokens: TokenStream) -> Result<Self> {
        let mut item: ItemFn = syn::parse2(tokens.clone())
            .map_err(|syntax_error| explain_unparsed(attribute, tokens, syntax_error))?;
        let form = if item.sig.asyncness.is_some() {
            Form::AsyncFn
        } else if returned_future(&mut item.block).is_some() {
            Form::ReturnsFuture
        } else if tokio_future(&mut item.block).is_some() {
            Form::TokioEntry
        } else {
            return Err(Error::new_spanned(
                item.sig.fn_token,
                format!(
                    "`#[{attribute}]` needs an asynchronous body: make this an `async fn`, \
                     or end it with `async move {{ .. }}` or `Box::pin(async move {{ .. }})`"
                ),
            ));
        };
        Ok(Self { item, form })
    }

    /// Whether the body is the whole function, and so owns every argument.
    pub(crate) fn body_owns_arguments(&self) -> bool {
        self.form != Form::ReturnsFuture
    }

    /// The statements that run at the call, before the returned future exists.
    pub(crate) fn eager_statements(&self) -> &[Stmt] {
        match (self.form, self.item.block.stmts.as_slice()) {
            (Form::ReturnsFuture, [eager @ .., _future]) => eager,
            _ => &[],
        }
    }

    /// The body as statements for a new async block, in which it means what it meant before.
    pub(crate) fn body(&mut self) -> TokenStream {
        let output_hint = self.output_hint();
        let block = self.body_mut();
        let statements = &block.stmts;
        // Braces that belong to the macro draw no `unused_braces` warning.
        let braces = Span::call_site().located_at(block.brace_token.span.join());
        quote_spanned!(braces=> #output_hint { #(#statements)* })
    }

    /// Replaces the body with `setup` and then `future.await`.
    ///
    /// Where the function returns a future, `setup` stays outside it, so that it can read arguments
    /// that the future must not borrow.
    pub(crate) fn replace_body(mut self, setup: TokenStream, future: TokenStream) -> TokenStream {
        let verbatim = |tokens| Stmt::Expr(Expr::Verbatim(tokens), None);
        if self.form == Form::ReturnsFuture {
            self.body_mut().stmts = vec![verbatim(quote!(#future.await))];
            let statements = &mut self.item.block.stmts;
            statements.insert(statements.len() - 1, verbatim(setup));
        } else {
            // The macro's own block has the macro's edition, which drops the temporaries of the
            // last expression before the variables that they borrow.
            self.body_mut().stmts = vec![verbatim(quote!({ #setup #future.await }))];
        }
        self.item.into_token_stream()
    }

    /// How a new async block around the body should capture.
    pub(crate) fn capture(&mut self) -> Option<syn::Token![move]> {
        match self.form {
            Form::ReturnsFuture => returned_future(&mut self.item.block)?.capture,
            Form::AsyncFn | Form::TokioEntry => Some(Default::default()),
        }
    }

    fn body_mut(&mut self) -> &mut Block {
        let block = &mut *self.item.block;
        let future = match self.form {
            Form::AsyncFn => return block,
            Form::TokioEntry => tokio_future(block),
            Form::ReturnsFuture => returned_future(block),
        };
        &mut future.expect("`parse` found this future").block
    }

    /// An async block has no declared type, so `?` and coercions would have nothing to aim at.
    /// A first `return`, never taken, gives it one.
    fn output_hint(&self) -> Option<TokenStream> {
        let mut output = match (&self.item.sig.output, self.form) {
            (_, Form::ReturnsFuture) => return None,
            (ReturnType::Default, _) => parse_quote!(()),
            (ReturnType::Type(_, output), _) => (**output).clone(),
        };
        InferUnnameable.visit_type_mut(&mut output);
        Some(quote_spanned! {Span::mixed_site()=>
            if let ::core::option::Option::Some(__output) = ::core::option::Option::None::<#output> {
                return __output;
            }
        })
    }
}

fn explain_unparsed(attribute: &str, tokens: TokenStream, syntax_error: Error) -> Error {
    let advice = if syn::parse2::<TraitItemFn>(tokens.clone()).is_ok() {
        "needs a function with a body: put it on each implementation of this method"
    } else if syn::parse2::<syn::Item>(tokens).is_ok() {
        "works on functions only: put it on each `async fn` that needs it"
    } else {
        return syntax_error;
    };
    Error::new(Span::call_site(), format!("`#[{attribute}]` {advice}"))
}

fn returned_future(block: &mut Block) -> Option<&mut ExprAsync> {
    match block.stmts.last_mut()? {
        Stmt::Expr(tail, None) => async_block(tail),
        _ => None,
    }
}

fn async_block(expr: &mut Expr) -> Option<&mut ExprAsync> {
    match expr {
        Expr::Async(future) => Some(future),
        Expr::Group(group) => async_block(&mut group.expr),
        Expr::Call(call) if is_box_pin(&call.func) => async_block(call.args.first_mut()?),
        _ => None,
    }
}

fn is_box_pin(callee: &Expr) -> bool {
    let Expr::Path(callee) = callee else {
        return false;
    };
    let segments: Vec<_> = callee.path.segments.iter().collect();
    matches!(segments[..], [.., owner, name] if owner.ident == "Box" && name.ident == "pin")
}

/// tokio's attributes emit `let body = async { .. };` and later pass `body` to `block_on`.
fn tokio_future(block: &mut Block) -> Option<&mut ExprAsync> {
    if !block.to_token_stream().to_string().contains("block_on") {
        return None;
    }
    match block.stmts.first_mut()? {
        Stmt::Local(Local { pat: Pat::Ident(name), init: Some(init), .. })
            if name.ident == "body" =>
        {
            async_block(&mut init.expr)
        }
        _ => None,
    }
}

/// Puts `_` in place of the types that may be written in a signature but not in a body.
struct InferUnnameable;

impl VisitMut for InferUnnameable {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::ImplTrait(_) | Type::Never(_) => *ty = parse_quote!(_),
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }
}
