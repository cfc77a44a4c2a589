//! The expansion of `#[scoped]`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::{Attribute, FnArg, ItemFn, Pat, PatType, Result, parse_quote};

use crate::actor_future;
use crate::function::Function;
use crate::options::ScopedOptions;
use crate::variables::{conditions, is_reference, is_variable};

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let scope = syn::parse2::<ScopedOptions>(options.clone())?.scope();
    if let Some(handler) = scope_actor_future(item.clone(), &scope) {
        return Ok(handler.into_token_stream());
    }
    let mut function = Function::parse("scoped", item)?;
    if must_expand_later(&function.item) {
        let again = parse_quote!(#[::scopepool::scoped(#options)]);
        function.item.attrs.push(again);
        return Ok(function.item.into_token_stream());
    }

    let mut arguments = TokenStream::new();
    if function.body_owns_arguments() {
        let inputs = function.item.sig.inputs.iter_mut();
        arguments.extend(inputs.enumerate().map(move_into_scope));
    }
    let capture = function.capture();
    let body = function.body();
    let future = quote!(#scope.run(async #capture { #arguments #body }));
    Ok(function.replace_body(TokenStream::new(), future))
}

/// `None` unless the item is an actix handler that returns an `ActorFuture`.
fn scope_actor_future(item: TokenStream, scope: &TokenStream) -> Option<ItemFn> {
    let mut handler = syn::parse2(item).ok()?;
    let chain = actor_future::returned_by(&mut handler)?;
    *chain = parse_quote!(::scopepool::actix::ScopeExt::in_scope(#chain, #scope));
    Some(handler)
}

/// The attribute that expands last ends up outermost. A scope belongs outside a transaction, and
/// `#[instrument]` has to see the names in a pattern before they leave the signature.
fn must_expand_later(item: &ItemFn) -> bool {
    let has_attribute = |name| {
        let mut paths = item.attrs.iter().map(Attribute::path);
        paths.any(|path| path.segments.last().is_some_and(|last| last.ident == name))
    };
    let has_pattern = (item.sig.inputs.iter())
        .any(|input| matches!(input, FnArg::Typed(argument) if !is_plain_name(&argument.pat)));
    has_attribute("transactional") || (has_attribute("instrument") && has_pattern)
}

/// An async block takes only what it uses. These statements make it take the whole argument, and
/// drop it in the order that a function would.
fn move_into_scope((position, input): (usize, &mut FnArg)) -> TokenStream {
    match input {
        FnArg::Receiver(receiver) if is_reference(&receiver.ty) => TokenStream::new(),
        FnArg::Receiver(receiver) => {
            let receiver = receiver.self_token;
            quote!(let _ = &#receiver;)
        }
        FnArg::Typed(argument) if is_reference(&argument.ty) => TokenStream::new(),
        FnArg::Typed(argument) => rebind(position, argument),
    }
}

fn rebind(position: usize, argument: &mut PatType) -> TokenStream {
    // Lint levels follow the variable to where it is now declared.
    let lints: Vec<_> = (argument.attrs.extract_if(.., |attr| sets_lint_level(attr))).collect();
    let conditions = conditions(&argument.attrs);
    let pattern = argument.pat.clone();
    match &mut *argument.pat {
        Pat::Ident(binding) if is_plain_name(&pattern) => {
            binding.mutability = None;
            let name = &binding.ident;
            quote! {
                #(#conditions)* #(#lints)*
                #[allow(clippy::no_effect_underscore_binding, clippy::used_underscore_binding)]
                let #pattern = #name;
            }
        }
        in_signature => {
            // A pattern may leave parts unbound, so the whole value needs a name.
            let whole = format_ident!("__argument{position}", span = Span::mixed_site());
            *in_signature = parse_quote!(#whole);
            quote! {
                #(#conditions)* let mut #whole = #whole;
                #(#conditions)* #(#lints)* let #pattern = #whole;
            }
        }
    }
}

fn is_plain_name(pattern: &Pat) -> bool {
    matches!(pattern, Pat::Ident(binding)
        if binding.by_ref.is_none() && binding.subpat.is_none() && is_variable(binding))
}

fn sets_lint_level(attribute: &Attribute) -> bool {
    let levels = ["allow", "expect", "warn", "deny", "forbid"];
    levels.iter().any(|level| attribute.path().is_ident(level))
}
