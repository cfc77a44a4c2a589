//! The expansion of `#[transactional]`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{Attribute, Error, FnArg, PatIdent, Result, Stmt};

use crate::function::Function;
use crate::options::TransactionalOptions;
use crate::variables::{bindings, conditions, is_mutable_reference, is_reference, mentions};

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let options: TransactionalOptions = syn::parse2(options)?;
    let mut function = Function::parse("transactional", item)?;
    let body = function.body();
    let (mut setup, transaction) = configure(&options);
    let future = if options.once {
        quote!(#transaction.run_once(async move { #body }))
    } else {
        refuse_unrepeatable_arguments(&function, &body)?;
        let variables = variables_used(&function, &body);
        setup.extend(variables.iter().filter_map(Variable::justify_mut));
        let clones = variables.iter().map(Variable::clone_for_attempt);
        quote!(#transaction.run(|| { #(#clones)* async move { #body } }))
    };
    Ok(function.replace_body(setup, future))
}

/// Statements that evaluate the user's expressions, and the transaction builder that uses them.
fn configure(options: &TransactionalOptions) -> (TokenStream, TokenStream) {
    let pool = Ident::new("__pool", Span::mixed_site());
    let given_pool = &options.pool;
    let mut setup = quote!(let #pool = ::scopepool::Pool::clone(&(#given_pool)););
    let mut transaction = quote!(#pool.transaction_with());
    if let Some(level) = &options.isolation {
        transaction.extend(quote!(.isolation(::scopepool::Isolation::#level)));
    }
    if options.read_only {
        transaction.extend(quote!(.read_only()));
    }
    if options.deferrable {
        transaction.extend(quote!(.deferrable()));
    }
    if options.exactly_once {
        transaction.extend(quote!(.exactly_once()));
    }
    if let Some(given_policy) = &options.retry {
        let policy = Ident::new("__retry", Span::mixed_site());
        setup.extend(quote!(let #policy = #given_policy;));
        transaction.extend(quote!(.retry(#policy)));
    }
    (setup, transaction)
}

const ADD_ONCE: &str = "add `once`, as in `#[transactional(db, once)]`, to run without retries";

fn refuse_unrepeatable_arguments(function: &Function, body: &TokenStream) -> Result<()> {
    let reaches_body =
        |name: &Ident| function.body_owns_arguments() || mentions(body.clone(), name);
    for input in &function.item.sig.inputs {
        let (ty, names) = match input {
            FnArg::Receiver(receiver) => (&receiver.ty, vec![receiver.self_token.into()]),
            FnArg::Typed(argument) => {
                let bindings = bindings(&argument.pat).into_iter();
                (&argument.ty, bindings.map(|b| b.ident.clone()).collect())
            }
        };
        let problem = if is_mutable_reference(ty) {
            "a retry cannot undo what the failed attempt changed through `&mut`: \
             return the change instead"
        } else if matches!(input, FnArg::Receiver(_)) && !is_reference(ty) {
            "the first attempt would use up `self` and leave none for a retry: take `&self`"
        } else {
            continue;
        };
        if names.iter().any(reaches_body) {
            let message = format!("{problem}, or {ADD_ONCE}");
            return Err(Error::new_spanned(input, message));
        }
    }
    Ok(())
}

/// The arguments and earlier locals that each attempt needs a copy of.
fn variables_used<'a>(function: &'a Function, body: &TokenStream) -> Vec<Variable<'a>> {
    let inputs = function.item.sig.inputs.iter();
    let arguments = inputs.filter_map(|input| match input {
        FnArg::Typed(argument) => Some((&*argument.pat, &argument.attrs)),
        FnArg::Receiver(_) => None,
    });
    let statements = function.eager_statements().iter();
    let locals = statements.filter_map(|statement| match statement {
        Stmt::Local(local) => Some((&local.pat, &local.attrs)),
        _ => None,
    });

    let mut variables: Vec<Variable> = Vec::new();
    for (pattern, attributes) in arguments.chain(locals) {
        for binding in bindings(pattern) {
            let conditions = conditions(attributes);
            if conditions.is_empty() {
                variables.retain(|shadowed| shadowed.binding.ident != binding.ident);
            }
            variables.push(Variable { binding, conditions });
        }
    }
    variables.retain(|variable| mentions(body.clone(), &variable.binding.ident));
    variables
}

struct Variable<'a> {
    binding: &'a PatIdent,
    conditions: Vec<&'a Attribute>,
}

impl Variable<'_> {
    fn is_mutable(&self) -> bool {
        self.binding.mutability.is_some() && self.binding.by_ref.is_none()
    }

    /// The body changes only its clone, which would leave the user's `mut` looking needless.
    fn justify_mut(&self) -> Option<TokenStream> {
        let (name, conditions) = (&self.binding.ident, &self.conditions);
        self.is_mutable().then(|| quote!(#(#conditions)* let _ = &mut #name;))
    }

    fn clone_for_attempt(&self) -> TokenStream {
        let (name, conditions) = (&self.binding.ident, &self.conditions);
        let mutability = self.is_mutable().then(|| quote!(mut));
        // Placed at the variable, so that a missing `Clone` is reported there.
        let clone = quote_spanned! {Span::call_site().located_at(name.span())=>
            ::scopepool::__private::CloneForAttempt::clone_for_attempt(&#name)
        };
        quote! {
            #(#conditions)*
            #[allow(unused_mut, unused_variables, clippy::used_underscore_binding)]
            let #mutability #name = #clone;
        }
    }
}
