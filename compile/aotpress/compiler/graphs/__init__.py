"""From groups of captured calls to compiled graphs, each of which is compiled once."""
