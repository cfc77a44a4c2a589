//! The binary format carries no types, so the driver compares the caller's with the columns'.

use crate::pool;
use futures::TryStreamExt;
use scopepool::ErrorKind;
use scopepool::postgres::Postgres;
use scopepool::postgres::tokio_postgres::types::Type;
use server_tests::postgres::database;

const TABLE: &str = r#"CREATE DOMAIN count AS int8;
    CREATE TABLE "My (items)" (price float8, twice float8 GENERATED ALWAYS AS (price * 2) STORED,
                               name varchar(9), n count, sizes real[])"#;

#[tokio::test]
async fn types_that_are_not_the_columns_are_refused() {
    let db = database();
    db.psql(TABLE);
    let pool = pool::<Postgres>(&db.url());
    let all = [Type::INT8, Type::TEXT, Type::INT8, Type::FLOAT4_ARRAY];
    for (source, types) in [
        (r#""My (items)" (price)"#, &all[..1]),
        (r#"/* ( */ public."My (items)""#, &all),
        (r#""My (items)"(n, price)"#, &[Type::INT8, Type::TIMESTAMP]),
        (r#""My (items)" (sizes)"#, &[Type::INT4_ARRAY]),
    ] {
        let load = format!("COPY {source} FROM STDIN (FORMAT binary)");
        let error = pool.copy_in_binary(&load, types).await.expect_err(source);
        assert_eq!(error.kind(), ErrorKind::Misuse, "{source}: {error}");
        let export = format!("copy binary {source} to stdout");
        let error = pool.copy_out_binary(&export, types).await.expect_err(source);
        assert_eq!(error.kind(), ErrorKind::Misuse, "{source}: {error}");
    }
    let query = "COPY (SELECT (42)::float8 AS price, ') TO' -- )\n) TO STDOUT (FORMAT binary)";
    let error = pool.copy_out_binary(query, &all[..2]).await.unwrap_err().to_string();
    assert!(["price", "float8", "int8"].iter().all(|word| error.contains(word)), "{error}");
}

#[tokio::test]
async fn types_with_the_same_binary_form_are_taken() {
    let db = database();
    db.psql(TABLE);
    let pool = pool::<Postgres>(&db.url());
    let types = [Type::FLOAT8, Type::TEXT, Type::INT8, Type::FLOAT4_ARRAY];
    let load = r#"COPY "My (items)" FROM STDIN (FORMAT binary)"#;
    let mut copy = pool.copy_in_binary(load, &types).await.unwrap();
    copy.write(&[&42f64, &"kettle", &7i64, &vec![1f32]]).await.unwrap();
    copy.finish().await.unwrap();
    let export =
        r#"COPY (DELETE FROM "My (items)" RETURNING twice, name) TO STDOUT (FORMAT binary)"#;
    let rows = pool.copy_out_binary(export, &types[..2]).await.unwrap();
    let rows: Vec<_> = rows.try_collect().await.unwrap();
    assert_eq!((rows[0].get::<f64>(0), rows[0].get::<&str>(1)), (84.0, "kettle"));
}
