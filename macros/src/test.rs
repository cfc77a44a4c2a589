//! The expansion of `#[scopepool::test]`. Its options are spelt as those of `#[sqlx::test]`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::meta::ParseNestedMeta;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{Attribute, Error, Expr, Ident, ItemFn, Lit, LitStr, Meta, Result, Token, parenthesized};

const UNKNOWN_OPTION: &str = "unknown option: use `migrations = \"folder\"`, `migrations = false`, \
    `migrator = \"crate::MIGRATOR\"`, `fixtures(\"name\", ..)`, `url = <expression>` or `flavor`";
const FIXTURES: &str = "write `fixtures(\"users\", \"./posts.sql\")` or `fixtures(path = \"folder\", scripts(\"users\"))`";
/// These are for the test harness or the compiler. Any other is for the async function.
const OUTER_ATTRIBUTES: [&str; 8] =
    ["allow", "cfg", "cfg_attr", "deny", "doc", "expect", "ignore", "should_panic"];

#[derive(Default)]
struct Options {
    migrations: Option<TokenStream>,
    /// Their paths, from the test's own file.
    fixtures: Vec<LitStr>,
    url: Option<Expr>,
    is_current_thread: bool,
}

pub(crate) fn expand(arguments: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let mut options = Options::default();
    syn::meta::parser(|meta| options.read(&meta)).parse2(arguments.clone())?;
    let mut function: ItemFn = syn::parse2(item)?;
    if function.sig.asyncness.is_none() {
        return Err(Error::new_spanned(function.sig.fn_token, "make this an `async fn`"));
    }
    let is_outer =
        |it: &mut Attribute| OUTER_ATTRIBUTES.iter().any(|name| it.path().is_ident(name));
    let outer = Vec::from_iter(function.attrs.extract_if(.., is_outer));
    let should_panic =
        outer.iter().find(|it| it.path().is_ident("should_panic")).map(expected_panic);
    let name = &function.sig.ident;

    let run = if function.sig.inputs.is_empty() {
        if !arguments.is_empty() {
            let words = "these options are for a database: take a `Pool<D>` as an argument";
            return Err(Error::new_spanned(arguments, words));
        }
        quote!(::scopepool::testing::Test::run_alone(#name()))
    } else {
        let test = options.describe(name, should_panic.as_ref());
        // The test itself may have this name.
        let database = Ident::new("database", Span::mixed_site());
        let arguments = (function.sig.inputs.iter())
            .map(|it| quote_spanned!(it.span() => ::scopepool::testing::Argument::of(&#database)));
        quote!(#test.run(async |#database| #name(#(#arguments),*).await))
    };
    // The harness lets such a test return nothing.
    let (output, end) = match should_panic {
        Some(_) => (quote!(), quote!(;)),
        None => (quote!(-> ::std::process::ExitCode), quote!()),
    };
    Ok(quote! {
        #[::core::prelude::v1::test]
        #(#outer)*
        fn #name() #output {
            #function
            #run #end
        }
    })
}

/// What the message must contain, which may be nothing.
fn expected_panic(attribute: &Attribute) -> TokenStream {
    let expected = match &attribute.meta {
        Meta::NameValue(pair) => Some(pair.value.clone()),
        _ => attribute.parse_args::<syn::MetaNameValue>().ok().map(|pair| pair.value),
    };
    expected.map_or(quote!(""), ToTokens::into_token_stream)
}

impl Options {
    fn read(&mut self, meta: &ParseNestedMeta) -> Result<()> {
        let migrations = match meta.path.get_ident().map(Ident::to_string).as_deref() {
            Some("migrations") => match meta.value()?.parse() {
                Ok(Lit::Str(folder)) => quote!(Folder(#folder)),
                Ok(Lit::Bool(flag)) if !flag.value => quote!(None),
                _ => {
                    return Err(
                        meta.error("write `migrations = \"folder\"` or `migrations = false`")
                    );
                }
            },
            Some("migrator") => {
                let migrator: syn::Path = meta.value()?.parse::<LitStr>()?.parse()?;
                quote!(Migrator(&#migrator))
            }
            Some("fixtures") => {
                let fixtures =
                    read_fixtures(meta.input).map_err(|it| Error::new(it.span(), FIXTURES));
                self.fixtures.extend(fixtures?);
                return Ok(());
            }
            Some("url") => {
                self.url = Some(meta.value()?.parse()?);
                return Ok(());
            }
            Some("flavor") => {
                self.is_current_thread = match &*meta.value()?.parse::<LitStr>()?.value() {
                    "current_thread" => true,
                    "multi_thread" => false,
                    _ => {
                        return Err(
                            meta.error("write `flavor = \"current_thread\"`, or leave it out")
                        );
                    }
                };
                return Ok(());
            }
            _ => return Err(meta.error(UNKNOWN_OPTION)),
        };
        match self.migrations.replace(migrations) {
            Some(_) => Err(meta.error("the migrations are named twice: remove one")),
            None => Ok(()),
        }
    }

    fn describe(&self, name: &Ident, should_panic: Option<&TokenStream>) -> TokenStream {
        let optional = |value: Option<TokenStream>| match value {
            Some(value) => quote!(::core::option::Option::Some(#value)),
            None => quote!(::core::option::Option::None),
        };
        let url =
            optional(self.url.as_ref().map(|it| quote!(::std::string::ToString::to_string(&#it))));
        let should_panic = optional(should_panic.cloned());
        let (migrations, fixtures) =
            (self.migrations.clone().unwrap_or(quote!(Usual)), &self.fixtures);
        let is_current_thread = self.is_current_thread;
        quote! {
            ::scopepool::testing::Test {
                package: ::core::env!("CARGO_MANIFEST_DIR"),
                module: ::core::module_path!(),
                name: ::core::stringify!(#name),
                url: #url,
                migrations: ::scopepool::testing::Source::#migrations,
                fixtures: &[#((#fixtures, ::core::include_str!(#fixtures))),*],
                should_panic: #should_panic,
                is_current_thread: #is_current_thread,
            }
        }
    }
}

fn read_fixtures(input: ParseStream) -> Result<Vec<LitStr>> {
    let list;
    parenthesized!(list in input);
    let names = Punctuated::<LitStr, Token![,]>::parse_terminated;
    let (folder, names) = if list.peek(LitStr) {
        (None, names(&list)?)
    } else {
        let path: syn::MetaNameValue = list.parse()?;
        list.parse::<Token![,]>()?;
        let scripts: syn::MetaList = list.parse()?;
        list.parse::<Option<Token![,]>>()?;
        if !path.path.is_ident("path") || !scripts.path.is_ident("scripts") {
            return Err(Error::new_spanned(path, FIXTURES));
        }
        (
            Some(syn::parse2::<LitStr>(path.value.into_token_stream())?.value()),
            scripts.parse_args_with(names)?,
        )
    };
    let locate = |name: LitStr| {
        let text = name.value();
        let path = match (&folder, text.strip_suffix(".sql")) {
            (None, Some(_)) if text.contains('/') => text,
            (folder, stem) => {
                format!("{}/{}.sql", folder.as_deref().unwrap_or("fixtures"), stem.unwrap_or(&text))
            }
        };
        LitStr::new(&path, name.span())
    };
    Ok(names.into_iter().map(locate).collect())
}
