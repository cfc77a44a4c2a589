//! What may stand between each attribute's parentheses.

use proc_macro2::{Ident, TokenStream};
use quote::quote;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Expr, Result, Token};

pub(crate) struct ScopedOptions {
    pub(crate) isolated: bool,
    pub(crate) elastic: bool,
}

impl Parse for ScopedOptions {
    fn parse(input: ParseStream) -> Result<Self> {
        let options: TokenStream = input.parse()?;
        match options.to_string().replace(", ", ",").replace(" ,", ",").trim_end_matches(',') {
            "" => Ok(Self { isolated: false, elastic: false }),
            "isolated" => Ok(Self { isolated: true, elastic: false }),
            "elastic" => Ok(Self { isolated: false, elastic: true }),
            "isolated,elastic" | "elastic,isolated" => Ok(Self { isolated: true, elastic: true }),
            _ => Err(Error::new_spanned(
                options,
                "unknown option: write `#[scoped]` or `#[scoped(isolated)]`, with or without `elastic`",
            )),
        }
    }
}

impl ScopedOptions {
    /// An expression that makes the scope.
    pub(crate) fn scope(&self) -> TokenStream {
        let open = if self.isolated { quote!(isolated) } else { quote!(new) };
        let elastic = self.elastic.then(|| quote!(.elastic()));
        quote!(::scopepool::Scope::#open() #elastic)
    }
}

pub(crate) struct TransactionalOptions {
    pub(crate) pool: Expr,
    /// A variant of `scopepool::Isolation`.
    pub(crate) isolation: Option<Ident>,
    pub(crate) retry: Option<Expr>,
    pub(crate) read_only: bool,
    pub(crate) deferrable: bool,
    pub(crate) once: bool,
    pub(crate) exactly_once: bool,
}

const POOL_FIRST: &str =
    "name the pool first, as in `#[transactional(db)]` or `#[transactional(self.db, read_only)]`";
const UNKNOWN_OPTION: &str = "unknown option: use `isolation = <level>`, `read_only`, `deferrable`, `once`, \
                              `exactly_once` or `retry = <policy>`";
const UNKNOWN_LEVEL: &str = "write `isolation = serializable`, `isolation = repeatable_read` \
                             or `isolation = read_committed`";

impl Parse for TransactionalOptions {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut options = Self {
            pool: parse_pool(input)?,
            isolation: None,
            retry: None,
            read_only: false,
            deferrable: false,
            once: false,
            exactly_once: false,
        };
        let mut seen = Vec::new();
        while !input.is_empty() {
            input.parse::<Token![,]>()?;
            if input.is_empty() {
                break;
            }
            let name: Ident = input.parse().map_err(reworded(UNKNOWN_OPTION))?;
            if seen.contains(&name) {
                let message = format!("`{name}` is given twice: remove one");
                return Err(Error::new(name.span(), message));
            }
            options.parse_option(&name, input)?;
            seen.push(name);
        }
        match &options.retry {
            Some(retry) if options.once => Err(Error::new_spanned(
                retry,
                "`once` never retries: remove either `once` or `retry`",
            )),
            _ => Ok(options),
        }
    }
}

impl TransactionalOptions {
    fn parse_option(&mut self, name: &Ident, input: ParseStream) -> Result<()> {
        match name.to_string().as_str() {
            "isolation" => {
                self.isolation = Some(parse_isolation(input).map_err(reworded(UNKNOWN_LEVEL))?);
            }
            "retry" => {
                let advice = reworded("write `retry = <policy>`");
                input.parse::<Token![=]>().map_err(advice)?;
                self.retry = Some(input.parse()?);
            }
            "read_only" => self.read_only = true,
            "deferrable" => self.deferrable = true,
            "once" => self.once = true,
            "exactly_once" => self.exactly_once = true,
            _ => return Err(Error::new(name.span(), UNKNOWN_OPTION)),
        }
        Ok(())
    }
}

fn parse_pool(input: ParseStream) -> Result<Expr> {
    let pool = input.parse().map_err(reworded(POOL_FIRST))?;
    // `read_only` is not among these, as it is also a likely name for a replica's pool.
    let is_option = match &pool {
        Expr::Assign(_) => true,
        Expr::Path(name) => name.path.is_ident("once") || name.path.is_ident("exactly_once"),
        _ => false,
    };
    if is_option {
        return Err(Error::new_spanned(pool, POOL_FIRST));
    }
    Ok(pool)
}

fn parse_isolation(input: ParseStream) -> Result<Ident> {
    input.parse::<Token![=]>()?;
    let level: Ident = input.parse()?;
    let variant = match level.to_string().as_str() {
        "serializable" => "Serializable",
        "repeatable_read" => "RepeatableRead",
        "read_committed" => "ReadCommitted",
        _ => return Err(Error::new(level.span(), UNKNOWN_LEVEL)),
    };
    Ok(Ident::new(variant, level.span()))
}

fn reworded(advice: &'static str) -> impl Fn(Error) -> Error {
    move |error| Error::new(error.span(), advice)
}
