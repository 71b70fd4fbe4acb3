"""A small shop: it charges a card, mails a receipt and tells a partner."""
