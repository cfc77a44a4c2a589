CREATE TABLE customers (id integer PRIMARY KEY);
CREATE TABLE orders (customer integer REFERENCES customers DEFERRABLE INITIALLY DEFERRED);
