"""Forward and backward in pieces that fit."""
