//! The gRPC services that mountwarden speaks.
