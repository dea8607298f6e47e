//! What every test of real parts needs: namespaces, processes, tools and guests.
