//! What audits ask of the API server.
