CREATE TABLE users (id integer PRIMARY KEY);
CREATE TABLE stamps (stamp varchar(40));
