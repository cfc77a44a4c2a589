//! Which variables a function declares, and which of them a body names.

use proc_macro2::{Ident, Spacing, TokenStream, TokenTree};
use syn::ext::IdentExt;
use syn::visit::{self, Visit};
use syn::{Attribute, Pat, PatIdent, Type};

/// The variables that a pattern binds.
pub(crate) fn bindings(pattern: &Pat) -> Vec<&PatIdent> {
    struct Collect<'a>(Vec<&'a PatIdent>);

    impl<'a> Visit<'a> for Collect<'a> {
        fn visit_pat_ident(&mut self, binding: &'a PatIdent) {
            if is_variable(binding) {
                self.0.push(binding);
            }
            visit::visit_pat_ident(self, binding);
        }
    }

    let mut collect = Collect(Vec::new());
    collect.visit_pat(pattern);
    collect.0
}

/// Only the capital letter tells a unit struct or `None` from a variable.
pub(crate) fn is_variable(binding: &PatIdent) -> bool {
    let name = binding.ident.unraw().to_string();
    !name.starts_with(char::is_uppercase)
}

pub(crate) fn is_mutable_reference(ty: &Type) -> bool {
    matches!(ungrouped(ty), Type::Reference(reference) if reference.mutability.is_some())
}

pub(crate) fn is_reference(ty: &Type) -> bool {
    matches!(ungrouped(ty), Type::Reference(_))
}

fn ungrouped(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => ungrouped(&group.elem),
        Type::Paren(paren) => ungrouped(&paren.elem),
        _ => ty,
    }
}

/// The `#[cfg]`s of a declaration, which any statement about its variable must repeat.
pub(crate) fn conditions(attributes: &[Attribute]) -> Vec<&Attribute> {
    let is_cfg = |attribute: &&Attribute| attribute.path().is_ident("cfg");
    attributes.iter().filter(is_cfg).collect()
}

/// Whether `code` may use `variable`. It reads tokens, so that it sees into macro calls.
pub(crate) fn mentions(code: TokenStream, variable: &Ident) -> bool {
    let name = variable.unraw().to_string();
    let tokens: Vec<_> = code.into_iter().collect();
    tokens.iter().enumerate().any(|(at, token)| match token {
        TokenTree::Group(group) => mentions(group.stream(), variable),
        TokenTree::Ident(ident) => {
            ident.unraw() == name && !ends_in_dot(&tokens[..at]) && !starts_path(&tokens[at + 1..])
        }
        TokenTree::Literal(literal) => interpolates(&literal.to_string(), &name),
        TokenTree::Punct(_) => false,
    })
}

/// One dot leads to a field or method. Two lead to the end of a range, which may be a variable.
fn ends_in_dot(before: &[TokenTree]) -> bool {
    let is_dot = |token: &&TokenTree| matches!(token, TokenTree::Punct(p) if p.as_char() == '.');
    before.iter().rev().take_while(is_dot).count() == 1
}

fn starts_path(after: &[TokenTree]) -> bool {
    matches!(after, [TokenTree::Punct(first), TokenTree::Punct(second), ..]
        if first.as_char() == ':' && first.spacing() == Spacing::Joint && second.as_char() == ':')
}

fn interpolates(format_string: &str, name: &str) -> bool {
    [format!("{{{name}}}"), format!("{{{name}:"), format!("{name}$")]
        .iter()
        .any(|placeholder| format_string.contains(placeholder))
}
