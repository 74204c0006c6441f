"""The page behind `ferry ui`. Its routes are private: they may change with any release."""
