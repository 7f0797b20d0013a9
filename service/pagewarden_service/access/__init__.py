"""Who may call, and on what terms: keys, tenants and certificates, and their reloading."""
