"""/v1/twilio: phone calls, through Twilio's Media Streams."""
